{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "fuseline.metadata" . | nindent 2 }}
    {{- range $name, $value := .Values.podMonitor.labels }}
    {{ $name }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "fuseline.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      scheme: {{ include "fuseline.scheme" . }}
      interval: {{ .Values.podMonitor.interval }}
      authorization:
        credentials: {name: {{ include "fuseline.keys" . }}, key: api-key}
      {{- with .Values.tls.secretName }}
      tlsConfig:
        serverName: {{ include "fuseline.name" $ }}.{{ $.Release.Namespace }}.svc
        ca:
          secret: {name: {{ . }}, key: ca.crt}
      {{- end }}
{{- end }}
