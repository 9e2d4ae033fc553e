# One node with eight GPUs, which prefill and decode share as the load asks.
# This file has been rendered and validated, and never run.
model: HuggingFaceTB/SmolLM3-3B
settings:
  device: gpu
  max-model-len: 32768
cache: {persistent: true, size: 100Gi, accessMode: ReadWriteOnce}
prefill: &worker
  gpus: 1
  maxReplicas: 5
  resources:
    requests: {cpu: 4, memory: 24Gi}
    limits: {memory: 24Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  rollout: {maxSurge: 1, maxUnavailable: 0}
decode: *worker
controller:
  settings:
    # Two GPUs stay free, so that each role can start a new pod before it stops an old one.
    gpu-budget: 6
