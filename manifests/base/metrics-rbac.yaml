# Bind this to whoever scrapes podthaw.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: podthaw-metrics}
rules:
  - {nonResourceURLs: [/metrics], verbs: [get]}
