# Only the chart has these. They exist during an upgrade, and apply the CRDs of the new image before anything else changes.
apiVersion: v1
kind: ServiceAccount
metadata: {name: podthaw-crds, namespace: podthaw-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: podthaw-crds}
rules:
  # A server-side apply names its object, so this confines `create` too.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [create, patch]
    resourceNames:
      - podthawconfigs.podthaw.dev
      - podusages.podthaw.dev
      - nodeusages.podthaw.dev
      - stuckpods.podthaw.dev
      - podreleases.podthaw.dev
      - podinspections.podthaw.dev
      - podsnapshots.podthaw.dev
      - historyrequests.podthaw.dev
      - historyanswers.podthaw.dev
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: podthaw-crds}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podthaw-crds}
subjects: [{kind: ServiceAccount, name: podthaw-crds, namespace: podthaw-system}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: podthaw-crds, namespace: podthaw-system}
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {app.kubernetes.io/name: podthaw-crds}
    spec:
      serviceAccountName: podthaw-crds
      restartPolicy: Never
      nodeSelector: {kubernetes.io/os: linux}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: crds
          image: localhost/podthaw
          command: [python3, -m, podthaw_operator.deploy.upgrade_crds]
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 10m, memory: 100Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
