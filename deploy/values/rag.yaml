# A chat model, an embedder and a reranker at one URL, sharing twelve GPUs as their loads ask.
# This file has been rendered and validated, and never run.
settings: {device: gpu}
cache: {persistent: true, size: 100Gi}
prefill: &worker
  gpus: 1
  resources:
    requests: {cpu: 4, memory: 16Gi}
    limits: {memory: 16Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
decode: *worker
controller:
  settings: {gpu-budget: 12}
models:
  - name: chat
    model: HuggingFaceTB/SmolLM3-3B
    settings: {max-model-len: 32768}
    decode: {replicas: 2, maxReplicas: 8}
    kvTiers:
      hostMemory: 32Gi
      disk: {enabled: true, persistent: true, size: 500Gi}
  - name: embedder
    model: sentence-transformers/all-mpnet-base-v2
    decode: {enabled: false}
  - name: reranker
    model: cross-encoder/ms-marco-MiniLM-L6-v2
    decode: {enabled: false}
    controller:
      settings: {target-prefill-use: 0.5}
