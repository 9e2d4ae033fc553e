"""Makes a running cluster's model call a tool."""

import os

from openai import OpenAI

weather = {
    "name": "get_weather",
    "description": "Today's weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Tokyo"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}

client = OpenAI(base_url=os.environ.get("CLEAVE_URL", "http://127.0.0.1:8000") + "/v1", api_key="none")
reply = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Is it raining in Paris?"}],
    tools=[{"type": "function", "function": weather}],
    tool_choice="required",
    parallel_tool_calls=False,
    temperature=0,
)
for call in reply.choices[0].message.tool_calls:
    print(call.function.name, call.function.arguments)
