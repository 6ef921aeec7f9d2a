# Bind this to whoever scrapes podthaw.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: podthaw-metrics}
rules:
  - {nonResourceURLs: [/metrics], verbs: [get]}
---
# Both programs ask the API server who holds a scraper's token, and whether that user may get /metrics.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: podthaw-reviews}
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: podthaw-reviews}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podthaw-reviews}
subjects:
  - {kind: ServiceAccount, name: podthaw-operator, namespace: podthaw-system}
  - {kind: ServiceAccount, name: podthaw-sidecar, namespace: podthaw-system}
