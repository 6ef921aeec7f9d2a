# A component: podthaw runs in DryRun until a PodthawConfig names another mode.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: podthaw-operator}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: PODTHAW_DEFAULT_MODE, value: DryRun}
