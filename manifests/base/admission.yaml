# The policies know podthaw's service accounts by name, in any namespace, since Kustomize does not rewrite CEL.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: podthaw-sidecar}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [podthaw.dev], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: ["*/*"]}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [events]}
  matchConditions:
    - name: sidecar
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:podthaw-sidecar$')
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: objects
      expression: "[dyn(object), dyn(oldObject)].filter(o, o != null)"
  validations:
    - expression: variables.node != ''
      message: a podthaw sidecar's token must name its node
    - expression: >-
        variables.objects.all(o, variables.node ==
        (request.resource.resource == 'events' ? o.?source.?host.orValue('') : o.?spec.?nodeName.orValue('')))
      message: a podthaw sidecar may write only the objects of its own node
    - expression: request.resource.resource != 'nodeusages' || variables.objects.all(o, o.metadata.name == variables.node)
      message: a podthaw sidecar may write only the NodeUsage of its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: podthaw-sidecar}
spec: {policyName: podthaw-sidecar, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: podthaw-operator}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE, DELETE], resources: [pods]}
  matchConditions:
    - name: operator
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:podthaw-operator$')
  validations:
    - expression: has(oldObject.metadata.deletionTimestamp)
      message: the podthaw operator may touch only pods that are already terminating
    - expression: >-
        object == null || (object.spec == oldObject.spec
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?annotations == oldObject.metadata.?annotations)
      message: the podthaw operator may change nothing of a pod but its finalizers
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: podthaw-operator}
spec: {policyName: podthaw-operator, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: podthaw-release}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [podthaw.dev], apiVersions: ["*"], operations: [CREATE], resources: [podreleases]}
  validations:
    - expression: object.spec.?requestedBy.orValue('') == request.userInfo.username
      message: spec.requestedBy must be your own name, as kubectl auth whoami shows it
      messageExpression: "'spec.requestedBy must be your own name, which is ' + request.userInfo.username"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: podthaw-release}
spec: {policyName: podthaw-release, validationActions: [Deny]}
