{{- if not .Values.keys.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "fuseline.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "fuseline.metadata" . | nindent 2 }}
data:
  {{- range list "admin-key" "api-key" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
