"""What `helm test` runs: one real request for each model, through the Service."""

import json
import os
import sys

import httpx

GENERATING = [("/v1/completions", {"prompt": "Hello", "max_tokens": 4, "temperature": 0})]
# The values do not say which of these a model does.
POOLING = [
    ("/v1/embeddings", {"input": "Hello"}),
    ("/v1/rerank", {"query": "Hello", "documents": ["Hello"]}),
    ("/classify", {"input": "Hello"}),
]

key = os.environ.get("CLEAVE_API_KEY", "").split(",")[0].strip()
# The certificate, if there is one, names the public host and not the Service.
with httpx.Client(base_url=os.environ["URL"], verify=False, timeout=300) as client:
    if key:
        if client.get("/v1/models").status_code != 401:
            sys.exit("The gateway answered without a key.")
        client.headers["Authorization"] = f"Bearer {key}"
    for model, generates in json.loads(os.environ["GENERATES"]).items():
        for route, body in GENERATING if generates else POOLING:
            reply = client.post(route, json={"model": model} | body)
            if reply.status_code != 400:
                break
        if not reply.is_success:
            sys.exit(f"{model}: {reply.status_code}: {reply.text}")
        print(f"{model} served {route}:", reply.json()["usage"])
