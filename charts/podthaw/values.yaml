# Where podthaw runs. Empty means the release's namespace, or podthaw-system for a release in "default".
namespaceOverride: ""

# The operator's image. The sidecars follow it.
image:
  repository: localhost/podthaw
  tag: ""  # default: the chart's appVersion
  digest: ""  # such as sha256:…, which takes the tag's place
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The operator's pod. The sidecars' is set in `config`.
resources: {}  # empty keeps requests of 10m and 100Mi, and a limit of 512Mi
tolerations: []
nodeSelector: {}  # besides kubernetes.io/os: linux
priorityClassName: system-cluster-critical  # "" for none

# Labels for every object of the chart, and for the operator's pod.
commonLabels: {}

# The spec of the PodthawConfig. Empty leaves the defaults. To start in DryRun: {remediation: {mode: DryRun}}
config: {}

# A PodMonitor with a token that may only read /metrics, and alert rules, for the Prometheus Operator.
monitoring: false
# Their labels. kube-prometheus-stack takes only those with {release: ITS-RELEASE-NAME}.
monitoringLabels: {}

# Who may reach podthaw's ports.
networkPolicy:
  enabled: false
  from: []  # NetworkPolicy peers. Empty means the namespace "monitoring"
