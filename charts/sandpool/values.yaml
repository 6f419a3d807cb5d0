image:
  # No image is published: build one from the Dockerfile, push it, and name it here.
  repository: sandpool
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# One leads. All serve the webhook.
replicas: 2

controller:
  # "[::]" on an IPv6 cluster.
  listenAddress: 0.0.0.0
  logFormat: text
  logLevel: info
  # How long history is kept, and an analysisId is replayed.
  historyDays: 90
  # Further variables, as in a pod's spec. `sandpool controller --help` lists the SANDPOOL_* ones.
  env: []

# Enough for 20,000 queued jobs; see docs/performance.md.
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
# Default: replicas prefer different nodes.
affinity: {}
podAnnotations: {}
priorityClassName: ""

database:
  external:
    # A Secret with a postgres:// URL. Naming one leaves out the bundled PostgreSQL.
    secretName: ""
    secretKey: url
    # A Secret with ca.crt. Naming one makes the connection require TLS and verify the server.
    # Its keys are files in /etc/sandpool/database, where the URL's sslcert and sslkey can name them.
    tlsSecretName: ""
  # Its password is in the Secret <release>-postgresql, which the controller's pod makes unless you have.
  # Both that Secret and the volume outlast `helm uninstall`.
  bundled:
    image: postgres:17
    storage: 8Gi
    # Default: the cluster's.
    storageClassName: ""
    resources:
      requests: {cpu: 100m, memory: 256Mi}

# The access API, through which users reach files and history. It needs the API server's aggregation layer.
api:
  enabled: true

# Where samples and evidence are kept: a bucket or a volume. With neither, jobs that need one wait.
files:
  maxBytes: 1073741824
  s3:
    # s3://BUCKET/PREFIX
    url: ""
    # Default: Amazon's.
    endpoint: ""
    region: us-east-1
    # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Default: the pod's own identity.
    secretName: ""
  volume:
    # Such as 100Gi, to have a claim made, which outlasts `helm uninstall`. Or name one of your own.
    size: ""
    existingClaim: ""
    storageClassName: ""
    # ReadWriteOnce will do for one replica.
    accessMode: ReadWriteMany

rbac:
  # Adds <release>-view and <release>-edit to Kubernetes' own view, edit and admin roles.
  # Whoever can edit a namespace can then lease VMs from any pool that admits it.
  aggregate: false

monitoring:
  # These two need the Prometheus Operator's CRDs.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # For the ServiceMonitor and the PrometheusRule, if your Prometheus selects by label.
  labels: {}
