apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: podthaw-system
resources: [../../../manifests/base]
components: [../../../manifests/dry-run]  # leave this out to start in the mode Safe
images:
  - {name: localhost/podthaw, newName: example.com/podthaw, newTag: 0.1.0-0123456789ab}  # what make image prints
