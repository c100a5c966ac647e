apiVersion: v1
kind: Service
metadata:
  {{- include "fuseline.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "fuseline.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: {{ include "fuseline.scheme" . }}}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: {{ if .Values.tls.secretName }}https{{ else }}kubernetes.io/h2c{{ end }}}
