"""LoRA adapters as PEFT saves them: finding, checking and reading their files."""
