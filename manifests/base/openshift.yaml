# OpenShift admits a privileged pod only if its service account may use that SCC. Elsewhere this grants nothing.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: podthaw-sidecar-scc, namespace: podthaw-system}
rules:
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: podthaw-sidecar-scc, namespace: podthaw-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podthaw-sidecar-scc}
subjects: [{kind: ServiceAccount, name: podthaw-sidecar, namespace: podthaw-system}]
