kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: podthaw
# With a worker, a test that stops a kubelet leaves the control plane alone.
nodes:
  - role: control-plane
    # Of the kind that scripts/tools.py pins. Its default, 1.35, refuses a host with cgroup v1.
    image: &image kindest/node:v1.34.3@sha256:08497ee19eace7b4b5348db5c6a1591d7752b164530a36f855cb0f2bdcbadd48
  - role: worker
    image: *image
