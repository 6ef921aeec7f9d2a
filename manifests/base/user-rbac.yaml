apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podthaw-view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
  - apiGroups: [podthaw.dev]
    resources: [podusages, podsnapshots, podinspections, nodeusages, stuckpods, podreleases, podthawconfigs, historyrequests, historyanswers]
    verbs: [get, list, watch]
  # The operator reports its health there.
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [podthaw-operator], verbs: [get]}
  # This tells the command line which namespace podthaw is in.
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], resourceNames: [podthaw-sidecar], verbs: [get]}
---
# Part of no built-in role: it makes a privileged sidecar run perf on the pods of the namespace that it is bound in.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: podthaw-inspect}
rules:
  - {apiGroups: [podthaw.dev], resources: [podinspections], verbs: [get, list, watch, create, delete]}
---
# Earlier releases made this role part of edit. `kubectl apply` deletes nothing, so it is shipped to overwrite that label.
# Whoever is bound to it by name keeps the right.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podthaw-edit
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "false"}
rules:
  - {apiGroups: [podthaw.dev], resources: [podinspections], verbs: [create, delete]}
---
# Part of edit and not of view, since asking makes each node write an answer. Bind it to viewers who may ask.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podthaw-history
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules:
  - {apiGroups: [podthaw.dev], resources: [historyrequests], verbs: [get, create, delete]}
  - {apiGroups: [podthaw.dev], resources: [historyanswers], verbs: [list, watch]}
---
# Part of no built-in role: it amounts to approving every remedy on every node. See docs/security.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: podthaw-release}
rules:
  - {apiGroups: [podthaw.dev], resources: [podreleases], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [podthaw.dev], resources: [stuckpods], verbs: [get, list, watch]}
  # To find the node or the running pod that is named, with no right to read a pod's spec.
  - {apiGroups: [podthaw.dev], resources: [nodeusages, podusages], verbs: [get]}
---
# Part of no built-in role: it reads the processes, stacks and mounts of any whole node, with no shell there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: podthaw-capture}
rules:
  # The admission policy podthaw-capture asks for the verb capture.
  - {apiGroups: [podthaw.dev], resources: [historyrequests], verbs: [get, create, delete, capture]}
  - {apiGroups: [podthaw.dev], resources: [historyanswers], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
