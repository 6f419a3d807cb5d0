image:
  # No image is published: build one with scripts/image or the Dockerfile, push it, and name it here.
  repository: sandpool
  # Default: the chart's appVersion.
  tag: ""
  # sha256:…, which pins the image whatever its tag says.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The objects' names begin with this. Default: the release's name. Choose it when you install: the volumes are named after it.
fullnameOverride: ""
# The label app.kubernetes.io/name. Kubernetes does not let it change later.
nameOverride: ""
# For every object and pod.
commonLabels: {}

serviceAccount:
  create: true
  # Default: the release's name.
  name: ""
  annotations: {}

# One leads. All serve the webhook.
replicas: 2

controller:
  # "[::]" on an IPv6 cluster.
  listenAddress: 0.0.0.0
  # The API server must reach the pods on these. In a private GKE cluster it reaches only 443 and 10250.
  ports:
    webhook: 9443
    access: 8443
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
# A constraint without a labelSelector counts the controller's pods.
topologySpreadConstraints: []
podLabels: {}
podAnnotations: {}
priorityClassName: ""
# As in a pod's spec, and its container's.
extraVolumes: []
extraVolumeMounts: []
# These meet the `restricted` Pod Security level. Set a field to null to leave it out.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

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
    nodeSelector: {}
    tolerations: []
    affinity: {}
    priorityClassName: ""
    podLabels: {}
    podSecurityContext:
      runAsNonRoot: true
      runAsUser: 999
      runAsGroup: 999
      fsGroup: 999
      fsGroupChangePolicy: OnRootMismatch
      seccompProfile: {type: RuntimeDefault}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}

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

# Has cert-manager issue the certificates of the webhook and the access API. Default: the controller issues its own.
certManager:
  enabled: false
  # Such as {kind: ClusterIssuer, name: internal}. It must fill in ca.crt. Default: a CA made for the purpose.
  issuerRef: {}

# Lets only the controller reach the bundled database, and the database reach nothing.
networkPolicy:
  enabled: false
  # NetworkPolicy peers that may call the webhook and the access API, and that may read /metrics. Default: any.
  apiServerFrom: []
  metricsFrom: []
  # Egress rules for the API server, Proxmox, and any database or S3 server of yours. DNS and the bundled database
  # are added. Default: the controller may connect anywhere.
  egress: []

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
