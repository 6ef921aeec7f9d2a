{{- with .Values.config }}
apiVersion: podthaw.dev/v1
kind: PodthawConfig
metadata:
  name: default
  {{- with $.Values.commonLabels }}
  labels: {{ toJson . }}
  {{- end }}
spec:
  {{- toYaml . | nindent 2 }}
{{- end }}
