# Set the repository variable REGISTRY to the image registry. For any but GitHub's, also set the secret REGISTRY_TOKEN.
name: release
on:
  push: {tags: ["v*"]}
permissions: {contents: write, packages: write}
jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}
      - run: make test
      - name: Name the image, and check that the tag is the package's version
        run: |
          test "$(.venv/bin/podthaw --version)" = "podthaw ${GITHUB_REF_NAME#v}"
          echo "REPOSITORY=${{ vars.REGISTRY }}/${GITHUB_REPOSITORY,,}" >> "$GITHUB_ENV"
          echo "VERSION=${GITHUB_REF_NAME#v}" >> "$GITHUB_ENV"
      - name: Build the wheel, and krew's archive and manifest
        run: |
          .venv/bin/python -m build --wheel --no-isolation
          .venv/bin/python -m scripts.krew.package dist/*.whl "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - name: Install them with krew, before anything is published
        run: |
          export KREW_ROOT=$RUNNER_TEMP/krew
          "$(.venv/bin/python scripts/tools.py krew)/kubectl-krew" install --manifest dist/podthaw.yaml --archive dist/*.tar.gz
          test "$("$KREW_ROOT/bin/kubectl-podthaw" --version)" = "podthaw $VERSION"
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ github.actor }}
          password: ${{ secrets.REGISTRY_TOKEN || github.token }}
      - uses: docker/build-push-action@v6
        with:
          context: .
          platforms: linux/amd64,linux/arm64
          push: true
          tags: ${{ env.REPOSITORY }}:${{ env.VERSION }}
      - name: Build the chart and install.yaml
        run: |
          sed -i "s|localhost/podthaw|$REPOSITORY|" charts/podthaw/values.yaml manifests/install.yaml
          "$(.venv/bin/python scripts/tools.py checks)/helm" package charts/podthaw --destination dist
          cp manifests/install.yaml dist/
      - run: gh release create "$GITHUB_REF_NAME" --generate-notes dist/*
        env:
          GH_TOKEN: ${{ github.token }}
