apiVersion: v1
kind: Namespace
metadata:
  name: podthaw-system
  labels:
    # The sidecar is privileged. The operator would meet the restricted standard.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
