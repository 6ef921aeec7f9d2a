apiVersion: v1
kind: Namespace
metadata:
  name: podthaw-system
  # Without this, OpenShift adds the cluster's default node selector, and keeps the sidecar off the other nodes.
  annotations: {openshift.io/node-selector: ""}
  labels:
    # The sidecar is privileged. The operator would meet the restricted standard.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
