apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: podthaw
spec:
  version: v${version}
  homepage: ${homepage}
  shortDescription: Say what is broken, why, and what to do
  description: |
    `kubectl podthaw why` gives the root cause and the next step for a broken
    pod, workload, Service, claim, namespace or node. It reads objects, Events
    and logs with your own rights, and needs nothing in the cluster.
  caveats: |
    podthaw needs python3 on the PATH, and Python 3.11 or later with venv
    (on Debian and Ubuntu: python3-venv).

    Its first run downloads Python packages, each pinned by its hash, from
    pip's index into the plugin's own folder. Do that now, before an incident:

      kubectl podthaw --version

    For completion, and for the short name `podthaw` that some answers use:

      cd "$${KREW_ROOT:-$$HOME/.krew}/bin"
      ln -s kubectl-podthaw kubectl_complete-podthaw
      ln -s kubectl-podthaw podthaw

    Uninstalling removes all but these two links.
  platforms:
    - selector:
        matchExpressions:
          - {key: os, operator: In, values: [linux, darwin]}
          - {key: arch, operator: In, values: [amd64, arm64]}
      uri: ${uri}
      sha256: "${sha256}"
      bin: kubectl-podthaw
