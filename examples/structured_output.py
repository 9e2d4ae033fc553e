"""Holds a running cluster's reply to a schema, and gets it back as an object."""

import os
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel


class Review(BaseModel):
    sentiment: Literal["positive", "negative"]
    recommended: bool


client = OpenAI(base_url=os.environ.get("CLEAVE_URL", "http://127.0.0.1:8000") + "/v1", api_key="none")
reply = client.chat.completions.parse(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Rate this review in JSON: I loved every page."}],
    response_format=Review,
    temperature=0,
)
print(repr(reply.choices[0].message.parsed))
