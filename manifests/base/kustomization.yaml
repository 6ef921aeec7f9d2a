apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - quota.yaml
  - crds.yaml
  - operator-rbac.yaml
  - sidecar-rbac.yaml
  - user-rbac.yaml
  - metrics-rbac.yaml
  - openshift.yaml
  - admission.yaml
  - flow-control.yaml
  - operator.yaml
configurations:
  - kustomize-config.yaml
