# Lets an InferenceService run ONNX models on Fuseline. Set the image to where you pushed it.
#
# KServe leaves access control to its gateway, so the server takes no keys. To require one, add FUSELINE_API_KEY to the
# InferenceService's env; with no FUSELINE_ADMIN_KEY, nobody can then change the models.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: fuseline
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8080"
  supportedModelFormats:
    - {name: onnx, version: "1", autoSelect: false}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: registry.example.com/fuseline:0.1.0
      args:
        - serve
        - /mnt/models
        - --name={{.Name}}
        - --allow-anonymous
        - --strict-readiness
        - --port=8080
        - --grpc-port=9000
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
      resources:
        requests: {cpu: "1", memory: 4Gi}
        limits: {memory: 8Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
