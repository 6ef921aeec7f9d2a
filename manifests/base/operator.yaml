apiVersion: apps/v1
kind: Deployment
metadata:
  name: podthaw-operator
  namespace: podthaw-system
  labels: {app.kubernetes.io/name: podthaw, app.kubernetes.io/component: operator}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: podthaw, app.kubernetes.io/component: operator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: podthaw, app.kubernetes.io/component: operator}
    spec:
      serviceAccountName: podthaw-operator
      priorityClassName: system-cluster-critical
      enableServiceLinks: false
      # A Lease keeps two operators apart, and this way a dead node cannot hold up uninstalling.
      terminationGracePeriodSeconds: 0
      nodeSelector: {kubernetes.io/os: linux}
      securityContext:
        # The image's user is 65532. It is not pinned here, since OpenShift assigns one and refuses any other.
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: localhost/podthaw:0.1.0
          imagePullPolicy: IfNotPresent
          command: [podthaw-operator]
          env: [{name: PODTHAW_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}]
          ports: [{name: metrics, containerPort: 9754}]
          resources:
            requests: {cpu: 10m, memory: 100Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 2, timeoutSeconds: 10, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 5}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 10, timeoutSeconds: 10}
