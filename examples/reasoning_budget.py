"""Limits reasoning to 16 tokens. Needs a reasoning model: cleave serve --model HuggingFaceTB/SmolLM3-3B"""

import os

from openai import OpenAI

client = OpenAI(base_url=os.environ.get("CLEAVE_URL", "http://127.0.0.1:8000") + "/v1", api_key="none")
reply = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Why is the sky blue?"}],
    temperature=0,
    extra_body={
        "reasoning_max_tokens": 16,
        "logits_processors_args": {"think_stop_sentence": " Time to answer."},
        "response_max_tokens": 20,
    },
)
message = reply.choices[0].message
print(f"Reasoning ({reply.usage.completion_tokens_details.reasoning_tokens} tokens): {message.reasoning_content}")
print(f"Answer: {message.content}")
