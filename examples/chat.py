"""Streams a chat reply from a running cluster with the `openai` SDK."""

import os

from openai import OpenAI

client = OpenAI(base_url=os.environ.get("CLEAVE_URL", "http://127.0.0.1:8000") + "/v1", api_key="none")
model = client.models.list().data[0].id

messages = [{"role": "user", "content": "What is the capital of France?"}]
for chunk in client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=30, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
