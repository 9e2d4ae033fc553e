# Every value of the chart, with its default. docs/kubernetes.md explains how they work together.

# A Hugging Face model id, or a folder in one of `volumes`. This or `models` is required.
model: ""
# A commit of a hub model. Pin one: pods that start on different days may otherwise get different weights.
revision: ""

# Further models behind the same gateways. A request that names none gets `model`, or else the first of these.
models: []
#  - name: embedder  # what requests call it; default: its `model`
#    model: sentence-transformers/all-MiniLM-L6-v2
#    revision: ""
#    # These, and preprocessor, postprocessor, kvTiers and the targets in controller.settings, win over the values below.
#    settings: {max-model-len: 256}
#    prefill: {maxReplicas: 2}
#    decode: {enabled: false}

# Any flag of docs/settings.md, without its dashes. Each goes to the roles that read it, and a role's own
# `settings` win.
settings:
  log-format: json
  # A pod that is told to stop leaves as soon as it is idle, and after this many seconds at the latest. An upgrade
  # that changes the fingerprint can cut off only a reply that takes longer.
  grace-period: 600
  # A gateway that is told to stop goes on taking requests until load balancers have heard of it.
  shutdown-delay: 10
  # Requests wait this long for a missing service, so it should exceed a worker's start-up.
  recovery-timeout: 600

# Begins the name of every object. Default: the release's name, with "-cleave" unless it has that word.
nameOverride: ""

# On every object and pod.
commonLabels: {}

# No images are published: build them from deploy/ and push them to `registry`. Workers run `cleave`, or with GPUs
# `cleave-gpu`, and the other roles `cleave-frontend`. A role's own `image` may name a repository, tag or digest.
image:
  registry: ""
  # Default: the chart's appVersion.
  tag: ""
  # Of `cleave`, in place of a tag. A digest names one image, so every role without its own then runs that one.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Of every pod but the controller's. It has no rights in the cluster.
serviceAccount:
  create: true
  name: ""
  # Such as a cloud's workload identity.
  annotations: {}

auth:
  # Clients must present an API key.
  enabled: true
  # Default: one key, drawn at install and kept across upgrades.
  apiKeys: []
  # Keys that also see every caller's requests on the page.
  adminApiKeys: []
  # Your own Secret, with `api-key`, `cluster-secret`, `redis-password` and perhaps `admin-api-key`. Needed wherever the
  # chart is rendered without the cluster (`helm template`, Argo CD), or each rendering would draw new secrets.
  existingSecret: ""

# For gated and private models.
hub:
  token: ""
  # Your own Secret, with `token`.
  existingSecret: ""

# Downloaded models, packed weights and compiled kernels. Default: each pod fetches into its own emptyDir.
cache:
  # Makes a claim that all pods share. It is kept when the release is uninstalled.
  persistent: false
  size: 100Gi
  storageClass: ""
  accessMode: ReadWriteMany
  existingClaim: ""

# Where workers keep KV that has left their pool.
kvTiers:
  # Host memory for each worker on GPUs, such as 32Gi. It is added to the pod's memory request and limit.
  hostMemory: ""
  disk:
    enabled: false
    size: 50Gi
    # Makes a claim that a model's workers share, and that goes with the release. Default: each pod has an emptyDir.
    persistent: false
    storageClass: ""
    accessMode: ReadWriteMany
    existingClaim: ""

# Added to the five services.
env: []
envFrom: []
volumes: []
volumeMounts: []
# Containers, which get the chart's securityContext but for the fields that they set.
initContainers: []
sidecars: []
# Fields that replace the chart's own, such as {timeoutSeconds: 20}.
startupProbe: {}
readinessProbe: {}
livenessProbe: {}

gpuResource: nvidia.com/gpu
# Each role's pods are spread over these node labels, as far as the scheduler can.
spreadOver: [topology.kubernetes.io/zone, kubernetes.io/hostname]
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
# Preprocessors and postprocessors of a new revision wait for all its workers, so this covers a whole rollout.
rolloutDeadlineSeconds: 7200

# Every role below also takes nodeSelector, tolerations, affinity, priorityClassName, podAnnotations, podLabels
# and image, and all but Redis take settings, env, envFrom, initContainers, sidecars and the probes. `maxDisrupted` is
# the role's disruption budget.
gateway:
  replicas: 2
  image: {repository: ""}
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 2Gi}
  rollout: {maxSurge: 100%, maxUnavailable: 0}
  maxDisrupted: 1

preprocessor:
  replicas: 2
  image: {repository: ""}
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 4Gi}
  rollout: {maxSurge: 100%, maxUnavailable: 0}
  maxDisrupted: 1

postprocessor:
  replicas: 2
  image: {repository: ""}
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  rollout: {maxSurge: 100%, maxUnavailable: 0}
  maxDisrupted: 1

prefill:
  # Without prefill workers, decode computes text prompts itself.
  enabled: true
  # With the controller, these are its bounds.
  replicas: 1
  maxReplicas: 4
  image: {repository: ""}
  # A worker on CPUs runs as many threads as it requests cores, unless `settings.threads` is set.
  resources:
    requests: {cpu: 2, memory: 4Gi}
    limits: {memory: 4Gi}
  # For each pod. A pod uses `settings.tensor-parallel-size` of them.
  gpus: 0
  runtimeClassName: ""
  # CUDA IPC between pods needs both, on both roles. They break the `restricted` Pod Security level.
  hostIPC: false
  hostPID: false
  # The size of /dev/shm. KV pools do not live there. Default: 1Gi for ranks on several GPUs, which NCCL needs.
  sharedMemory: ""
  rollout: {maxSurge: 25%, maxUnavailable: 0}
  maxDisrupted: 10%

decode:
  # Turn off for a model that only embeds, reranks or classifies. The postprocessors go too.
  enabled: true
  replicas: 1
  maxReplicas: 4
  image: {repository: ""}
  resources:
    requests: {cpu: 2, memory: 4Gi}
    limits: {memory: 4Gi}
  gpus: 0
  runtimeClassName: ""
  hostIPC: false
  hostPID: false
  sharedMemory: ""
  rollout: {maxSurge: 25%, maxUnavailable: 0}
  maxDisrupted: 10%

controller:
  enabled: true
  replicas: 2
  # Flags of `cleave controller`. Add gpu-budget to cap the GPUs of all models' workers together.
  settings:
    target-first-token-seconds: 2
    target-queued-tokens: 4096
    target-prefill-use: 0.7
    target-gap-seconds: 0.1
    target-kv-use: 0.7
    scale-up-window: 20
    scale-down-window: 300
  image: {repository: ""}
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 1Gi}
  rollout: {maxSurge: 1, maxUnavailable: 0}
  maxDisrupted: 1

redis:
  # An outside Redis, in place of the chart's own: its URL, or your own Secret with `url`.
  url: ""
  existingSecret: ""
  image: {repository: docker.io/library/redis, tag: 7.2-alpine}
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}

service:
  type: ClusterIP
  port: 8000
  grpcPort: 8001
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  # Gateways serve at /, so another path needs the annotation by which your ingress controller strips it.
  path: /
  pathType: Prefix
  tlsSecret: ""
  annotations: {}

httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the gateways. Default: anyone.
  clients: []
  # Peers that may read metrics.
  monitors:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
