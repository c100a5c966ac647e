apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "fuseline.metadata" . | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
automountServiceAccountToken: false
