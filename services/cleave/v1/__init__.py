"""Stubs generated from protos/. Only `inference_pb2` and `inference_pb2_grpc` are public."""
