# Copy to .github/workflows/, and put the repository that you get podthaw from, and its version, in place of OWNER/podthaw@main.
name: e2e
on: pull_request
permissions: {contents: read}
jobs:
  e2e:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: helm/kind-action@v1
        with:
          version: v0.31.0
          node_image: kindest/node:v1.34.3@sha256:08497ee19eace7b4b5348db5c6a1591d7752b164530a36f855cb0f2bdcbadd48
      - uses: OWNER/podthaw@main
      - name: Your tests
        run: make e2e
      - name: Fail on stuck pods, leaked processes, OOM kills and blown budgets
        uses: OWNER/podthaw@main
        with: {command: check, namespace: default, since: 6h, max-cpu: 500m, max-memory: 256Mi}
