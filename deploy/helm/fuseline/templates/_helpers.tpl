{{- define "fuseline.name" -}}
{{- ternary .Release.Name (printf "%s-fuseline" .Release.Name) (contains "fuseline" .Release.Name) | trunc 57 | trimSuffix "-" -}}
{{- end -}}

{{- define "fuseline.selector" -}}
app.kubernetes.io/name: fuseline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "fuseline.labels" -}}
{{ include "fuseline.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "fuseline.metadata" -}}
name: {{ include "fuseline.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "fuseline.labels" . | nindent 2 }}
{{- end -}}

{{- define "fuseline.keys" -}}
{{- .Values.keys.existingSecret | default (include "fuseline.name" .) -}}
{{- end -}}

{{- define "fuseline.scheme" -}}
{{- if .Values.tls.secretName }}https{{ else }}http{{ end -}}
{{- end -}}

{{/* Not empty if more than one pod is wanted. */}}
{{- define "fuseline.several" -}}
{{- if or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}yes{{ end -}}
{{- end -}}
