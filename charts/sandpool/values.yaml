image:
  # No image is published: build one with scripts/image or the Dockerfile, push it, and name it here.
  repository: sandpool
  # Default: the chart's appVersion.
  tag: ""
  # sha256:…, which pins the image whatever its tag says.
  digest: ""
  # As in a container's spec.
  pullPolicy: IfNotPresent
  # Such as [{name: registry}].
  pullSecrets: []

# The objects' names begin with this. Default: the release's name. Choose it when you install: the volumes are named after it.
fullnameOverride: ""
# The label app.kubernetes.io/name. Kubernetes does not let it change later.
nameOverride: ""
# For every object and pod.
commonLabels: {}

serviceAccount:
  # Whether the chart makes the account.
  create: true
  # Default: the release's name.
  name: ""
  # Such as a cloud's role for the bucket.
  annotations: {}

# One replica leads. All serve the webhook and the access API.
replicas: 2

controller:
  # "[::]" on an IPv6 cluster.
  listenAddress: 0.0.0.0
  # The API server must reach the pods on these. In a private GKE cluster it reaches only 443 and 10250.
  ports:
    # The admission webhook's port.
    webhook: 9443
    # The access API's port.
    access: 8443
  # text or json.
  logFormat: text
  # error, warn, info or debug.
  logLevel: info
  # How long history is kept, and an analysisId is replayed.
  historyDays: 90
  # Further variables, as in a pod's spec. `sandpool controller --help` lists the SANDPOOL_* ones.
  env: []

# Enough for 20,000 queued jobs; see docs/performance.md.
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}
# As in a pod's spec.
nodeSelector: {}
# As in a pod's spec.
tolerations: []
# Default: replicas prefer different nodes, unless they share the bundled volume for files.
affinity: {}
# A constraint without a labelSelector counts the controller's pods.
topologySpreadConstraints: []
# For the controller's pods.
podLabels: {}
# For the controller's pods.
podAnnotations: {}
# As in a pod's spec.
priorityClassName: ""
# As in a pod's spec.
extraVolumes: []
# As in a container's spec.
extraVolumeMounts: []
# This and the next meet the `restricted` Pod Security level. Set a field to null to leave it out.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
# For the controller's containers.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

database:
  external:
    # A Secret with a postgres:// URL. Naming one leaves out the bundled PostgreSQL.
    secretName: ""
    # The key of that Secret which has the URL.
    secretKey: url
    # A Secret with ca.crt. Naming one makes the connection require TLS and verify the server.
    # Its keys are files in /etc/sandpool/database, where the URL's sslcert and sslkey can name them.
    tlsSecretName: ""
  # The chart's own PostgreSQL. Its password is in the Secret <release>-postgresql, which the controller's pod makes unless you have.
  # Both that Secret and the volume outlast `helm uninstall`.
  bundled:
    # PostgreSQL's image.
    image: postgres:17
    # The volume's size.
    storage: 8Gi
    # Default: the cluster's.
    storageClassName: ""
    # As in a container's spec.
    resources:
      requests: {cpu: 100m, memory: 256Mi}
    # As in a pod's spec.
    nodeSelector: {}
    # As in a pod's spec.
    tolerations: []
    # As in a pod's spec.
    affinity: {}
    # As in a pod's spec.
    priorityClassName: ""
    # For the database's pod.
    podLabels: {}
    # For the database's pod.
    podSecurityContext:
      runAsNonRoot: true
      runAsUser: 999
      runAsGroup: 999
      fsGroup: 999
      fsGroupChangePolicy: OnRootMismatch
      seccompProfile: {type: RuntimeDefault}
    # For the database's container.
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}

# The access API, through which users reach files and history. It needs the API server's aggregation layer.
api:
  # Without it, only jobs that have no files are of use.
  enabled: true

# Where samples and evidence are kept: in a bucket or a volume of yours, or else in the bundled volume.
files:
  # The limit on one file.
  maxBytes: 1073741824
  # A ReadWriteOnce volume, which outlasts `helm uninstall`. All replicas then run on one node.
  bundled:
    # true, false or auto. With auto, a new installation gets the volume, and an upgrade keeps what there is.
    enabled: auto
    # The volume's size.
    storage: 20Gi
    # Default: the cluster's.
    storageClassName: ""
  s3:
    # s3://BUCKET/PREFIX.
    url: ""
    # Default: Amazon's.
    endpoint: ""
    # The bucket's region.
    region: us-east-1
    # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Default: the pod's own identity.
    secretName: ""
  volume:
    # Such as 100Gi, to have a claim made, which outlasts `helm uninstall`.
    size: ""
    # A claim of your own, in place of size.
    existingClaim: ""
    # Default: the cluster's.
    storageClassName: ""
    # ReadWriteOnce will do for one replica.
    accessMode: ReadWriteMany

# Has cert-manager issue the certificates of the webhook and the access API. Default: the controller issues its own.
certManager:
  # It needs cert-manager in the cluster.
  enabled: false
  # Such as {kind: ClusterIssuer, name: internal}. It must fill in ca.crt. Default: a CA made for the purpose.
  issuerRef: {}

# Lets only the controller reach the bundled database, and the database reach nothing.
networkPolicy:
  # It needs a network plugin that enforces policies.
  enabled: false
  # NetworkPolicy peers that may call the webhook and the access API. Default: any.
  apiServerFrom: []
  # NetworkPolicy peers that may read /metrics. Default: any.
  metricsFrom: []
  # Egress rules for the API server, Proxmox, and any database or S3 server of yours. DNS and the bundled database
  # are added. Default: the controller may connect anywhere.
  egress: []

rbac:
  # Adds <release>-view and <release>-edit to Kubernetes' own view, edit and admin roles.
  # Whoever can edit a namespace can then lease VMs from any pool that admits it.
  aggregate: false

monitoring:
  # A ServiceMonitor, which needs the Prometheus Operator's CRDs.
  serviceMonitor: false
  # A PrometheusRule, which needs the same CRDs.
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # For the ServiceMonitor and the PrometheusRule, if your Prometheus selects by label.
  labels: {}
