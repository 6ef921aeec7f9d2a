{{/* Whether this release made the object of which `found` is the result of a lookup. */}}
{{- define "podthaw.owns" -}}
{{- $owner := dig "metadata" "annotations" dict .found -}}
{{- if and (eq (get $owner "meta.helm.sh/release-name") .release.Name) (eq (get $owner "meta.helm.sh/release-namespace") .release.Namespace) }}true{{ end -}}
{{- end -}}

{{/* A release that already runs in podthaw-system stays there, wherever Helm keeps the release itself. */}}
{{- define "podthaw.namespace" -}}
{{- $operator := lookup "apps/v1" "Deployment" "podthaw-system" "podthaw-operator" -}}
{{- if .Values.namespaceOverride -}}
{{ .Values.namespaceOverride }}
{{- else if or (eq .Release.Namespace "default") (include "podthaw.owns" (dict "found" $operator "release" .Release)) -}}
podthaw-system
{{- else -}}
{{ .Release.Namespace }}
{{- end -}}
{{- end -}}

{{/* The chart makes only a namespace that nobody else has made, and keeps one that it has, which Helm would delete. */}}
{{- define "podthaw.makesNamespace" -}}
{{- $name := include "podthaw.namespace" . -}}
{{- $found := lookup "v1" "Namespace" "" $name -}}
{{- if or (include "podthaw.owns" (dict "found" $found "release" .Release)) (and (not $found) (ne $name .Release.Namespace)) }}true{{ end -}}
{{- end -}}

{{- define "podthaw.image" -}}
{{- if .Values.image.digest -}}
{{ .Values.image.repository }}@{{ .Values.image.digest }}
{{- else -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}
{{- end -}}
