"""The gateway: the public HTTP and gRPC APIs, and the dispatch of requests into the cluster."""
