apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: podthaw, namespace: podthaw-system}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: podthaw}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      honorLabels: true  # namespace, pod and container name what was measured, not the sidecar
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {action: labeldrop, regex: container}
