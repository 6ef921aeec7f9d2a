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
    # The record of an ending names the node of its last occurrence, and counts those of other nodes too.
    - expression: request.resource.resource != 'podsnapshots' || oldObject == null || dyn(oldObject).spec.reason != 'Ended'
      message: a podthaw sidecar may create the snapshot of an ending, but not delete it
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
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences)
      message: the podthaw operator may change nothing of a pod but its finalizers
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: podthaw-operator}
spec: {policyName: podthaw-operator, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: podthaw-operator-endings}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [podthaw.dev], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [podsnapshots]}
  matchConditions:
    - name: operator
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:podthaw-operator$')
  validations:
    - expression: "[dyn(object), dyn(oldObject)].all(o, o == null || o.spec.reason == 'Ended')"
      message: the podthaw operator may write only the PodSnapshots of endings
    - expression: >-
        object == null || (!has(object.metadata.ownerReferences) && object.metadata.?finalizers.orValue([]).all(f,
        oldObject != null && f in oldObject.metadata.?finalizers.orValue([])))
      message: the podthaw operator may give a PodSnapshot no owner, and no finalizer
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: podthaw-operator-endings}
spec: {policyName: podthaw-operator-endings, validationActions: [Deny]}
---
# RBAC cannot limit `create` to a name.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: podthaw-operator-names}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [configmaps]}
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [leases]}
  matchConditions:
    - name: operator
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:podthaw-operator$')
  validations:
    - expression: >-
        object.metadata.name in
        (request.resource.resource == 'leases' ? ['podthaw-operator'] : ['podthaw-sidecar', 'podthaw-placements'])
      message: the podthaw operator may create only its own ConfigMaps and its own Lease
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: podthaw-operator-names}
spec: {policyName: podthaw-operator-names, validationActions: [Deny]}
---
# Holds the operator to what podthaw_operator/deploy/daemonset.py makes. Fields are allowed by name, so one that a later
# Kubernetes adds is refused. Scheduling, resources, labels and annotations are free, since clusters often rewrite them.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: podthaw-operator-daemonset}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [daemonsets]}
  matchConditions:
    - name: operator
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:podthaw-operator$')
  variables:
    - name: pod
      expression: dyn(object.spec.template.spec)
    - name: container
      expression: variables.pod.containers[0]
    - name: otherFields
      expression: >-
        variables.pod.filter(field, !(field in [
        'affinity', 'containers', 'dnsPolicy', 'enableServiceLinks', 'hostPID', 'imagePullSecrets', 'nodeSelector',
        'priorityClassName', 'restartPolicy', 'schedulerName', 'securityContext', 'serviceAccount', 'serviceAccountName',
        'terminationGracePeriodSeconds', 'tolerations', 'topologySpreadConstraints', 'volumes']))
        + variables.container.filter(field, !(field in [
        'command', 'env', 'image', 'imagePullPolicy', 'livenessProbe', 'name', 'ports', 'readinessProbe', 'resources',
        'securityContext', 'startupProbe', 'terminationMessagePath', 'terminationMessagePolicy', 'volumeMounts']))
  validations:
    - expression: >-
        object.metadata.name == 'podthaw-sidecar'
        && object.spec.selector.?matchLabels[?'app.kubernetes.io/name'].orValue('') == 'podthaw'
        && object.spec.selector.?matchLabels[?'app.kubernetes.io/component'].orValue('') == 'sidecar'
      message: the podthaw operator may write only the DaemonSet podthaw-sidecar, which selects only sidecars
    - expression: >-
        object.metadata.?ownerReferences.orValue([]).all(o, o.kind == 'Deployment' && o.name == 'podthaw-operator')
        && object.metadata.?finalizers.orValue([]).all(f, oldObject != null && f in oldObject.metadata.?finalizers.orValue([]))
      message: the podthaw operator may give its DaemonSet no other owner, and no finalizer
    - expression: variables.pod.?serviceAccountName.orValue('') == 'podthaw-sidecar'
      message: the podthaw operator may use only the service account podthaw-sidecar
    - expression: size(variables.otherFields) == 0
      message: the podthaw operator may set only the fields that the sidecar needs
      messageExpression: "'the podthaw operator may not set ' + string(variables.otherFields[0])"
    - expression: >-
        size(variables.pod.containers) == 1 && variables.container.?command.orValue([]) == ['podthaw-sidecar']
      message: the podthaw operator may run only one container, with the command podthaw-sidecar
    - expression: >-
        !variables.pod.?enableServiceLinks.orValue(true) && variables.container.?env.orValue([]).all(e,
        (e.name == 'PODTHAW_CPU_WEIGHT_MILLICORES' && e.?value.orValue('').matches('^[0-9]{1,4}$')) || e in [
        dyn({'name': dyn('PODTHAW_POD_UID'), 'valueFrom': dyn({'fieldRef': {'apiVersion': 'v1', 'fieldPath': 'metadata.uid'}})}),
        dyn({'name': dyn('NODE_NAME'), 'valueFrom': dyn({'fieldRef': {'apiVersion': 'v1', 'fieldPath': 'spec.nodeName'}})}),
        dyn({'name': dyn('PODTHAW_NAMESPACE'), 'valueFrom': dyn({'fieldRef': {'apiVersion': 'v1', 'fieldPath': 'metadata.namespace'}})}),
        dyn({'name': 'PODTHAW_HISTORY', 'value': '/var/lib/podthaw'}),
        dyn({'name': 'PODTHAW_LOGS', 'value': 'off'}),
        dyn({'name': 'PODTHAW_SIGNALS', 'value': 'off'})])
      message: the podthaw operator may set only the sidecar's own environment variables
    - expression: >-
        variables.pod.?volumes.orValue([]).all(v,
        (v.name == 'tmp' && has(v.emptyDir))
        || (v.name == 'cgroup' && v.?hostPath.?path.orValue('') == '/sys/fs/cgroup')
        || (v.name == 'history' && v.?hostPath.?type.orValue('') == 'DirectoryOrCreate'
        && v.hostPath.path.matches('^(/[-A-Za-z0-9_][-A-Za-z0-9_.]*){2,}$')))
      message: the podthaw operator may use only the volumes cgroup, tmp and history
    - expression: >-
        variables.container.?volumeMounts.orValue([]).all(m, m in [
        {'name': 'cgroup', 'mountPath': '/sys/fs/cgroup'},
        {'name': 'tmp', 'mountPath': '/tmp'},
        {'name': 'history', 'mountPath': '/var/lib/podthaw'}])
      message: the podthaw operator may mount the sidecar's volumes only in their usual places
    - expression: >-
        ['startupProbe', 'livenessProbe', 'readinessProbe'].all(probe, !(probe in variables.container)
        || (has(variables.container[probe].httpGet) && !has(variables.container[probe].httpGet.host)))
      message: the podthaw operator may probe only the sidecar itself, over HTTP
    - expression: variables.container.?ports.orValue([]).all(p, !has(p.hostPort))
      message: the podthaw operator may open no port on the node
    # The container's own securityContext is privileged already.
    - expression: size(variables.pod.?securityContext.orValue({})) == 0
      message: the podthaw operator may not set the pod's securityContext
    # The kubelet mounts a file over that path, and copies it or the log into the pod's status.
    - expression: >-
        variables.container.terminationMessagePath == '/dev/termination-log'
        && variables.container.terminationMessagePolicy == 'File'
      message: the podthaw operator may not change the sidecar's termination message
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: podthaw-operator-daemonset}
spec: {policyName: podthaw-operator-daemonset, validationActions: [Deny]}
---
# Ties the image and the history's host path to the PodthawConfig, whose spec the operator cannot write.
# The operator's Deployment cannot be the parameter for the default image: after an uninstall, an API server keeps a
# stale copy of a built-in kind's parameters until it restarts (kubernetes/kubernetes#130887).
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: podthaw-operator-image}
spec:
  # An API server takes up to 30 s to learn of a new CRD. Fail would hold up each first install for that long.
  failurePolicy: Ignore
  paramKind: {apiVersion: podthaw.dev/v1, kind: PodthawConfig}
  matchConstraints:
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [daemonsets], resourceNames: [podthaw-sidecar]}
  matchConditions:
    - name: operator
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:podthaw-operator$')
  validations:
    # While its own Deployment rolls out, the operator keeps the image that the sidecars have.
    - expression: >-
        !has(params.spec.image) || object.spec.template.spec.containers[0].image in
        [params.spec.image, oldObject == null ? params.spec.image : oldObject.spec.template.spec.containers[0].image]
      message: the podthaw operator may run only the image in the PodthawConfig's spec.image
    - expression: >-
        object.spec.template.spec.?volumes.orValue([]).all(v, v.name != 'history'
        || v.?hostPath.?path.orValue('') == params.spec.?history.?path.orValue('/var/lib/podthaw'))
      message: the podthaw operator may mount only the folder in the PodthawConfig's history.path
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: podthaw-operator-image}
spec:
  policyName: podthaw-operator-image
  paramRef: {name: default, parameterNotFoundAction: Allow}
  validationActions: [Deny]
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
    # A sidecar finds its node's PodReleases by that label. A name that is too long for a label is shortened in it.
    - expression: >-
        !has(object.spec.nodeName) || size(object.spec.nodeName) > 63
        || object.metadata.?labels[?'podthaw.dev/node'].orValue('') == object.spec.nodeName
      message: a PodRelease with spec.nodeName needs that name in the label podthaw.dev/node too
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: podthaw-release}
spec: {policyName: podthaw-release, validationActions: [Deny]}
---
# A recording shows a whole node, so asking for one takes the right that taking it with kubectl exec would,
# or the verb capture, which only the role podthaw-capture has.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: podthaw-capture}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [podthaw.dev], apiVersions: ["*"], operations: [CREATE], resources: [historyrequests]}
  validations:
    - expression: >-
        !has(dyn(object.spec).capture)
        || authorizer.group('').resource('pods').subresource('exec').namespace(request.namespace).check('create').allowed()
        || authorizer.group('podthaw.dev').resource('historyrequests').namespace(request.namespace).check('capture').allowed()
      reason: Forbidden
      message: a capture of a node is only for those who may exec in podthaw's pods, or have the role podthaw-capture
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: podthaw-capture}
spec: {policyName: podthaw-capture, validationActions: [Deny]}
