apiVersion: v1
kind: ServiceAccount
metadata: {name: podthaw-sidecar, namespace: podthaw-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: podthaw-sidecar}
rules:
  # An admission policy confines every write to the sidecar's own node.
  - {apiGroups: [podthaw.dev], resources: [podusages], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [podthaw.dev], resources: [podsnapshots], verbs: [list, watch, create, delete]}
  - {apiGroups: [podthaw.dev], resources: [nodeusages], verbs: [list, watch, create, patch]}
  - {apiGroups: [podthaw.dev], resources: [stuckpods, podreleases, podinspections, historyrequests], verbs: [list, watch]}
  - {apiGroups: [podthaw.dev], resources: [historyanswers], verbs: [create]}
  - apiGroups: [podthaw.dev]
    resources: [podusages/status, nodeusages/status, stuckpods/status, podreleases/status, podinspections/status]
    verbs: [patch]
  - {apiGroups: [podthaw.dev], resources: [podthawconfigs, podreleases], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes, namespaces], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list, create]}
  # For its kubelet's Lease. A Role in kube-node-lease would be narrower, but a Kustomize overlay moves every Role.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: podthaw-sidecar}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podthaw-sidecar}
subjects: [{kind: ServiceAccount, name: podthaw-sidecar, namespace: podthaw-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: podthaw-sidecar, namespace: podthaw-system}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [podthaw-sidecar], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: podthaw-sidecar, namespace: podthaw-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podthaw-sidecar}
subjects: [{kind: ServiceAccount, name: podthaw-sidecar, namespace: podthaw-system}]
