# A PodMonitor can take a token only from a Secret. This account's one right is to get /metrics.
apiVersion: v1
kind: ServiceAccount
metadata: {name: podthaw-scraper, namespace: podthaw-system}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  name: podthaw-scraper
  namespace: podthaw-system
  annotations: {kubernetes.io/service-account.name: podthaw-scraper}
type: kubernetes.io/service-account-token
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: podthaw-scraper}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podthaw-metrics}
subjects: [{kind: ServiceAccount, name: podthaw-scraper, namespace: podthaw-system}]
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: podthaw, namespace: podthaw-system}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: podthaw}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      scheme: https
      tlsConfig: {insecureSkipVerify: true}  # each pod signs its own certificate
      authorization:
        credentials: {name: podthaw-scraper, key: token}
      honorLabels: true  # namespace, pod and container name what was measured, not the sidecar
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {action: labeldrop, regex: container}
