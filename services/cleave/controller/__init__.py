"""The Kubernetes autoscaler."""
