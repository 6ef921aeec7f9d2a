# Copy to .github/workflows/. Set the repository variable PODTHAW_REPOSITORY to the owner/name you get podthaw from.
name: e2e
on: pull_request
permissions: {contents: read}
jobs:
  e2e:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.PODTHAW_REPOSITORY }}
          path: .podthaw
      - uses: helm/kind-action@v1
        with: {cluster_name: e2e}
      - name: Install podthaw
        working-directory: .podthaw
        run: |
          make image
          kind load docker-image --name e2e localhost/podthaw:0.1.0
          kubectl apply -f manifests/install.yaml
          pipx install .
          kubectl wait --for condition=Established crd/podthawconfigs.podthaw.dev
          kubectl apply -f docs/examples/ci-config.yaml
          kubectl wait --for condition=Ready podthawconfig/default --timeout 5m
      - name: Your tests
        run: make e2e
      - name: Fail on stuck pods, leaked processes, OOM kills and blown budgets
        run: podthaw check --namespace default --max-cpu 500m --max-memory 256Mi
      - if: failure()
        run: podthaw why --all-namespaces -o wide
