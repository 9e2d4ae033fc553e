"""gRPC between services: credentials, channels, links and errors."""
