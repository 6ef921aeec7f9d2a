{{- with .Values.config }}
apiVersion: podthaw.dev/v1
kind: PodthawConfig
metadata:
  name: default
spec:
  {{- toYaml . | nindent 2 }}
{{- end }}
