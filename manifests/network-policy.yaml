# Lets only the namespace "monitoring" reach podthaw's ports, so that no other pod can flood them.
# /metrics takes a token with or without it. The kubelet's probes are always let through.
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
