{{- $s3 := .Values.store.s3 }}
{{- $shared := or $s3.url (eq .Values.store.volume.accessMode "ReadWriteMany") }}
{{- $scheme := include "fuseline.scheme" . | upper }}
{{- if and (include "fuseline.several" .) (not $shared) }}
{{- fail "replicas must share a store: set store.s3.url, or store.volume.accessMode=ReadWriteMany" }}
{{- end }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if int .Values.gpu.count }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource (int .Values.gpu.count))) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "fuseline.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    type: {{ if $shared }}RollingUpdate{{ else }}Recreate{{ end }}
    {{- if and $shared (hasKey ($resources.limits | default dict) .Values.gpu.resource) (not .Values.gpu.spare) }}
    # An old pod goes first, since the new one may need its GPUs.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- end }}
  selector:
    matchLabels:
      {{- include "fuseline.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "fuseline.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "fuseline.name" . }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      containers:
        - name: fuseline
          image: "{{ required "set image.repository to where you pushed the image" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          env:
            - name: FUSELINE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "fuseline.keys" . }}, key: admin-key}
            - name: FUSELINE_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "fuseline.keys" . }}, key: api-key}
            {{- $settings := dict "drain-timeout" .Values.drainSeconds "store" ($s3.url | default "/store") }}
            {{- if .Values.tls.secretName }}
            {{- $settings = merge $settings (dict "tls-cert" "/tls/tls.crt" "tls-key" "/tls/tls.key") }}
            {{- end }}
            {{- if int .Values.gpu.count }}
            {{- $devices := list }}
            {{- range until (int .Values.gpu.count) }}{{ $devices = append $devices (printf "gpu:%d" .) }}{{ end }}
            {{- $_ := set $settings "device" (join "," $devices) }}
            {{- end }}
            {{- range $name, $value := .Values.settings }}{{ $_ := set $settings ($name | replace "_" "-") $value }}{{ end }}
            {{- range $name, $value := $settings }}
            - name: FUSELINE_{{ $name | upper | replace "-" "_" }}
              {{- /* Helm reads numbers as floats, and would print a large one with an exponent. */}}
              value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
            {{- end }}
            {{- with $s3.endpoint }}
            - {name: AWS_ENDPOINT_URL, value: {{ quote . }}}
            {{- end }}
            {{- with $s3.region }}
            - {name: AWS_DEFAULT_REGION, value: {{ quote . }}}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          {{- with $s3.existingSecret }}
          envFrom:
            - secretRef: {name: {{ . }}}
          {{- end }}
          # The server is live once its workers are up, and ready once it has loaded the store's models.
          startupProbe:
            httpGet: {path: /v2/health/live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # Proxies go on sending requests for a moment after a pod is told to stop.
            preStop:
              exec: {command: [sleep, "5"]}
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            {{- if not $s3.url }}
            - {name: store, mountPath: /store}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- if not $s3.url }}
        - name: store
          persistentVolumeClaim: {claimName: {{ .Values.store.volume.existingClaim | default (include "fuseline.name" .) }}}
        {{- end }}
        {{- with .Values.tls.secretName }}
        - name: tls
          secret: {secretName: {{ . }}}
        {{- end }}
