# GKE admits pods of the critical priority classes outside kube-system only where a quota covers them.
apiVersion: v1
kind: ResourceQuota
metadata: {name: podthaw-critical-pods, namespace: podthaw-system}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
