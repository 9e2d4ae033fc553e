"""LoRA adapters in a worker."""
