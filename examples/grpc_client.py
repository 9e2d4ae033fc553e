"""Streams a completion from a running cluster over gRPC."""

import os

import grpc

from cleave.v1.inference_pb2 import Prompt, Request, Sampling
from cleave.v1.inference_pb2_grpc import InferenceStub

request = Request(prompts=[Prompt(text="One, two, three,")], sampling=Sampling(temperature=0, max_tokens=8))
with grpc.insecure_channel(os.environ.get("CLEAVE_GRPC_ADDRESS", "127.0.0.1:8001")) as channel:
    for response in InferenceStub(channel).Generate(request):
        for delta in response.deltas:
            print(delta.text, end="", flush=True)
print()
