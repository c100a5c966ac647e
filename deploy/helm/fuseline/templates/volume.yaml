{{- if not (or .Values.store.s3.url .Values.store.volume.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "fuseline.metadata" . | nindent 2 }}
  annotations:
    # It may hold the only copy of the models, so uninstalling leaves it.
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.store.volume.accessMode }}]
  {{- with .Values.store.volume.storageClassName }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.store.volume.size }}}
{{- end }}
