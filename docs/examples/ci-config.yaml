# For CI: a stuck pod should fail the run and not be released, and no deleted pod's figures should be dropped.
apiVersion: podthaw.dev/v1
kind: PodthawConfig
metadata:
  name: default
spec:
  remediation: {mode: "Off"}
  retention: {snapshotsPerNode: 1000}
