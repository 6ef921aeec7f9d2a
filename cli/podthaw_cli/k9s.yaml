# podthaw's keys for k9s: Shift-Y asks why, Shift-H shows the history, and Shift-E inspects a pod.
# Save this as k9s/plugins/podthaw.yaml in k9s's config folder. kubectl-podthaw must be on the PATH.
# No shell is involved: k9s hands each value over as one argument.
plugins:
  podthaw-why:
    shortCut: Shift-Y
    description: Why
    scopes: [pods, containers, workloads, deployments, statefulsets, daemonsets, replicasets, jobs, cronjobs, services,
      persistentvolumeclaims, persistentvolumes, namespaces, nodes, resourcequotas, apiservices]
    command: kubectl-podthaw
    args: [k9s, why, resource=$RESOURCE_NAME, group=$RESOURCE_GROUP, namespace=$NAMESPACE, name=$NAME, pod=$POD,
      kubeconfig=$KUBECONFIG, context=$CONTEXT, cluster=$CLUSTER, user=$USER, groups=$GROUPS]
  podthaw-history:
    shortCut: Shift-H
    description: History
    scopes: [pods, containers, workloads, deployments, statefulsets, daemonsets, replicasets, jobs, cronjobs, nodes]
    command: kubectl-podthaw
    args: [k9s, history, resource=$RESOURCE_NAME, group=$RESOURCE_GROUP, namespace=$NAMESPACE, name=$NAME, pod=$POD,
      kubeconfig=$KUBECONFIG, context=$CONTEXT, cluster=$CLUSTER, user=$USER, groups=$GROUPS]
  podthaw-inspect:
    shortCut: Shift-E
    description: Inspect
    dangerous: true  # it creates a PodInspection, so k9s --readonly leaves this key out
    scopes: [pods, containers]
    command: kubectl-podthaw
    args: [k9s, inspect, resource=$RESOURCE_NAME, group=$RESOURCE_GROUP, namespace=$NAMESPACE, name=$NAME, pod=$POD,
      kubeconfig=$KUBECONFIG, context=$CONTEXT, cluster=$CLUSTER, user=$USER, groups=$GROUPS]
