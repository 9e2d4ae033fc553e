# ERNIE 4.5 on many nodes, with an outside Redis, a Gateway API route and the Prometheus operator.
# A worker holds the whole model and computes on CPUs. This file has been rendered and validated, and never run.
model: baidu/ERNIE-4.5-21B-A3B-Thinking
settings:
  max-model-len: 32768
  quantization: wint8
  kv-cache-memory-bytes: 24GiB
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
  settings: {max-num-batched-tokens: 2048}
  resources: &resources
    requests: {cpu: 32, memory: 96Gi}
    limits: {memory: 96Gi}
decode:
  replicas: 8
  maxReplicas: 120
  resources: *resources
controller:
  settings:
    target-first-token-seconds: 20
    target-gap-seconds: 0.2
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
