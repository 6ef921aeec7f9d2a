# Usage writes get a small share of the API server of their own: under load they wait, and nobody else does.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata: {name: podthaw-usage}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: 5
    lendablePercent: 80
    borrowingLimitPercent: 0
    limitResponse:
      type: Queue
      queuing: {queues: 16, handSize: 4, queueLengthLimit: 25}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {name: podthaw-usage}
spec:
  matchingPrecedence: 8000  # ahead of the catch-all for service accounts, at 9000
  priorityLevelConfiguration: {name: podthaw-usage}
  distinguisherMethod: {type: ByNamespace}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: podthaw-sidecar, namespace: podthaw-system}
      resourceRules:
        - apiGroups: [podthaw.dev]
          resources: [podusages, podusages/status, nodeusages, nodeusages/status, podsnapshots, historyanswers]
          verbs: [create, update, patch, delete]
          namespaces: ["*"]
          clusterScope: true
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: podthaw-operator, namespace: podthaw-system}
      resourceRules:
        - apiGroups: [podthaw.dev]
          resources: [podsnapshots]
          verbs: [create, update, patch, delete]
          namespaces: ["*"]
