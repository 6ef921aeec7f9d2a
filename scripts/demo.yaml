# The demo's troubles. scripts/demo fills in $IMAGE and $NODE_NAME, and starts each by its label.
apiVersion: apps/v1
kind: Deployment
metadata: {name: orders, labels: {podthaw-demo: orders}}
spec:
  selector: {matchLabels: {app: orders}}
  template:
    metadata: {labels: {app: orders}}
    spec:
      nodeName: $NODE_NAME
      terminationGracePeriodSeconds: 2
      containers:
        - name: orders
          image: $IMAGE
          imagePullPolicy: IfNotPresent
          command: [sleep, inf]
          env: [{name: DB_PASSWORD, valueFrom: {secretKeyRef: {name: orders-db, key: password}}}]  # nobody creates it
---
apiVersion: v1
kind: Pod
metadata: {name: billing, labels: {podthaw-demo: billing}}
spec:
  nodeName: $NODE_NAME
  terminationGracePeriodSeconds: 2
  volumes: [{name: programs, configMap: {name: podthaw-demo}}]
  containers:
    - name: billing
      image: $IMAGE
      imagePullPolicy: IfNotPresent
      command: [python3, /app/billing.py]
      resources: {limits: {cpu: 500m}}  # it would use a whole CPU
      volumeMounts: [{name: programs, mountPath: /app}]
---
apiVersion: v1
kind: Pod
metadata: {name: bucket, labels: {podthaw-demo: bucket}}
spec:
  nodeName: $NODE_NAME
  terminationGracePeriodSeconds: 2
  restartPolicy: Never
  volumes: [{name: programs, configMap: {name: podthaw-demo}}, {name: data, hostPath: {path: /mnt}}]
  containers:
    - name: bucket
      image: $IMAGE
      imagePullPolicy: IfNotPresent
      command: [python3, /app/demo_bucket.py]
      securityContext: {privileged: true, runAsUser: 0}
      volumeMounts: [{name: programs, mountPath: /app}, {name: data, mountPath: /mnt, mountPropagation: Bidirectional}]
---
apiVersion: v1
kind: Pod
metadata: {name: db-0, labels: {podthaw-demo: db-0}}
spec:
  nodeName: $NODE_NAME
  terminationGracePeriodSeconds: 2
  restartPolicy: Never
  volumes: [{name: data, hostPath: {path: /mnt/bucket}}]
  containers:
    - name: db-0
      image: $IMAGE
      imagePullPolicy: IfNotPresent
      command: [cat, /data/backup]
      volumeMounts: [{name: data, mountPath: /data}]
---
apiVersion: v1
kind: Pod
metadata: {name: uploads, labels: {podthaw-demo: uploads}}
spec:
  nodeName: $NODE_NAME
  terminationGracePeriodSeconds: 2
  containers:
    - name: uploads
      image: $IMAGE
      imagePullPolicy: IfNotPresent
      command: [sh, -c, sleep 5; exec dd if=/dev/zero of=/dev/null bs=100M]  # a buffer of 100 MiB
      resources: {limits: {memory: 32Mi}}
