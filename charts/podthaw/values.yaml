# The operator's image. The sidecars follow it.
image:
  repository: localhost/podthaw
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The spec of the PodthawConfig. Empty leaves the defaults.
config: {}

# A PodMonitor and alert rules, for the Prometheus Operator.
monitoring: false
