# No entry of `models` inherits these. Written by helm/schema.py.
- served-model-name
- deployment
- revision
- hf-overrides
- lora-modules
- chat-template
- reasoning-parser
- tool-call-parser
- image-token-ids
