apiVersion: v1
kind: ServiceAccount
metadata: {name: podthaw-operator, namespace: podthaw-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: podthaw-operator}
rules:
  - {apiGroups: [podthaw.dev], resources: [podthawconfigs], verbs: [get, list, watch]}
  - {apiGroups: [podthaw.dev], resources: [nodeusages], verbs: [list, watch]}
  - {apiGroups: [podthaw.dev], resources: [stuckpods], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [podthaw.dev], resources: [podinspections], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [podthaw.dev], resources: [historyrequests], verbs: [list, watch, delete]}
  - {apiGroups: [podthaw.dev], resources: [historyanswers], verbs: [create]}
  # A namespace's team reads the diagnosis of its stuck pod there.
  - {apiGroups: [podthaw.dev], resources: [podusages], verbs: [get, create, patch]}
  # It folds and expires the records of endings. An admission policy confines its writes to those.
  - {apiGroups: [podthaw.dev], resources: [podsnapshots], verbs: [get, list, watch, create, update, patch, delete]}
  # It cannot create one, so it cannot approve anything.
  - {apiGroups: [podthaw.dev], resources: [podreleases], verbs: [get, list, watch, delete]}
  - apiGroups: [podthaw.dev]
    resources: [podthawconfigs/status, stuckpods/status, podinspections/status, podreleases/status, historyrequests/status]
    verbs: [patch]
  # patch and delete serve ForceDelete, RemoveFinalizers and dry runs. An admission policy confines them to pods that are already terminating.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  # What a stuck pod holds up, and whether its volumes' drivers are on its node.
  - {apiGroups: [""], resources: [namespaces, persistentvolumeclaims, persistentvolumes], verbs: [get]}
  - {apiGroups: [storage.k8s.io], resources: [csinodes, volumeattachments], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [apps], resources: [statefulsets], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list, create]}
  # To tell an uninstall from a deleted PodthawConfig.
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], resourceNames: [podthawconfigs.podthaw.dev], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: podthaw-operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podthaw-operator}
subjects: [{kind: ServiceAccount, name: podthaw-operator, namespace: podthaw-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: podthaw-operator, namespace: podthaw-system}
rules:
  # Admission policies confine what it creates to the names below, and the DaemonSet to the sidecar.
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list, watch, create]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [podthaw-sidecar], verbs: [get, update]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch, create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [podthaw-sidecar, podthaw-placements], verbs: [get, update]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [podthaw-operator], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: podthaw-operator, namespace: podthaw-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podthaw-operator}
subjects: [{kind: ServiceAccount, name: podthaw-operator, namespace: podthaw-system}]
