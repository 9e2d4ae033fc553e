# A small model on kind or minikube: one pod of each service, with no autoscaling.
model: HuggingFaceTB/SmolLM2-135M-Instruct
settings:
  max-model-len: 2048
  kv-cache-memory-bytes: 256MiB
  grace-period: 60
  log-format: text
cache: {persistent: true, size: 5Gi, accessMode: ReadWriteOnce}
gateway: {replicas: 1}
preprocessor: {replicas: 1}
postprocessor: {replicas: 1}
prefill: &worker
  settings: {threads: 2}
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 2Gi}
decode: *worker
controller: {enabled: false}
