# Lets only the namespace "monitoring" reach podthaw's ports. The kubelet's probes are always let through.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: podthaw, namespace: podthaw-system}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: podthaw}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9753, protocol: TCP}, {port: 9754, protocol: TCP}]
      from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
