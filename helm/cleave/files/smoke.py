"""What `helm test` runs: one real request through the Service."""

import os
import sys

import httpx

key = os.environ.get("CLEAVE_API_KEY", "").split(",")[0].strip()
# The certificate, if there is one, names the public host and not the Service.
with httpx.Client(base_url=os.environ["URL"], verify=False, timeout=300) as client:
    if key:
        if client.get("/v1/models").status_code != 401:
            sys.exit("The gateway answered without a key.")
        client.headers["Authorization"] = f"Bearer {key}"
    if os.environ["GENERATES"] == "true":
        reply = client.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 4, "temperature": 0})
    else:
        reply = client.post("/v1/embeddings", json={"input": "Hello"})
    if not reply.is_success:
        sys.exit(f"{reply.status_code}: {reply.text}")
    print("Served:", reply.json()["usage"])
