kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: podthaw
# With a worker, a test that stops a kubelet leaves the control plane alone.
nodes:
  - role: control-plane
  - role: worker
