apiVersion: v2
name: cleave
description: An LLM server that runs prefill and decode in separate workers
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
