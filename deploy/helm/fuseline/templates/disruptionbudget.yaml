{{- if and .Values.disruptionBudget.enabled (include "fuseline.several" .) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "fuseline.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "fuseline.selector" . | nindent 6 }}
{{- end }}
