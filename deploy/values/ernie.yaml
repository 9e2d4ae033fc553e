# ERNIE 4.5 on many nodes with 80 GB GPUs, an outside Redis, a Gateway API route and the Prometheus operator.
# A prefill worker is split over two GPUs, and a decode worker has one.
# This file has been rendered and validated, and never run.
model: baidu/ERNIE-4.5-21B-A3B-Thinking
settings:
  device: gpu
  max-model-len: 32768
  max-queued-requests: 4096
  grace-period: 1800
  recovery-timeout: 1200
hub: {existingSecret: hugging-face}
auth: {existingSecret: cleave-keys}
redis: {existingSecret: cleave-redis}
cache: {persistent: true, size: 300Gi}
rolloutDeadlineSeconds: 14400
gateway: {replicas: 4}
preprocessor: {replicas: 4}
postprocessor: {replicas: 4}
prefill:
  replicas: 4
  maxReplicas: 40
  gpus: 2
  settings: {tensor-parallel-size: 2, enable-expert-parallel: true}
  resources: &resources
    requests: {cpu: 8, memory: 32Gi}
    limits: {memory: 32Gi}
  tolerations: &tolerations
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
decode:
  replicas: 8
  maxReplicas: 120
  gpus: 1
  resources: *resources
  tolerations: *tolerations
controller:
  settings:
    scale-down-window: 900
httpRoute:
  enabled: true
  parentRefs: [{name: public, namespace: gateways}]
  hostnames: [ernie.example.com]
networkPolicy:
  clients:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: gateways}
serviceMonitor: {enabled: true}
