image:
  # Required. Build the Dockerfile's `cpu`, `nvidia` or `gpu` target, and push it to your own registry.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Ignored while autoscaling is on. More than one needs a store on S3, or a ReadWriteMany volume.
replicas: 1

gpu:
  count: 0
  resource: nvidia.com/gpu
  runtimeClassName: ""
  # Whether the cluster has, or can add, GPUs for one more pod. If so, an update starts each new pod before it stops an
  # old one. If not, it stops the old one first, so a single replica is down until the new one is ready.
  spare: false

# On a CPU, the default memory budget is half of the memory limit.
resources:
  requests: {cpu: "1", memory: 4Gi}
  limits: {memory: 8Gi}

keys:
  # A Secret with the entries `admin-key` and `api-key`. If empty, the chart makes one with random keys and keeps them
  # across upgrades. Tools that only render the chart, such as Argo CD, cannot keep them, so name a Secret there.
  existingSecret: ""

tls:
  # A Secret of type kubernetes.io/tls. It turns TLS on for both ports.
  secretName: ""

store:
  s3:
    # Such as s3://bucket/prefix. If empty, models are kept on the volume below.
    url: ""
    # For a server other than AWS's.
    endpoint: ""
    region: ""
    # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Leave it empty to use the service account's role.
    existingSecret: ""
  volume:
    existingClaim: ""
    accessMode: ReadWriteOnce
    storageClassName: ""
    size: 20Gi

# Flags of `fuseline serve`, such as {lanes: 4, frontends: 2, memory-budget: 20GiB}.
settings: {}
extraEnv: []

# Seconds that requests get to finish when a pod stops.
drainSeconds: 25

service:
  type: ClusterIP
  annotations: {}

serviceAccount:
  annotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs a metrics adapter that serves the pods' fuseline_queue_depth; see docs/deployment.md.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # Waiting requests for each pod.
  queueDepth: 8

# Needs the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
