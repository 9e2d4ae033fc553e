"""A tool loop in the OpenAI Agents SDK, over both APIs, whole and streamed. Prints what happened as JSON."""

import asyncio
import json
import sys
from typing import Literal

import agents
from openai import AsyncOpenAI

agents.set_tracing_disabled(True)


@agents.function_tool
def weather(city: Literal["Paris", "Rome"]) -> str:
    """Tells the weather in a city."""
    return f"It is snowing in {city}."


async def main(url, name):
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    runs = []
    for model in agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel:
        # A model this small has to be told to call. The SDK lifts the choice after the first call.
        settings = agents.ModelSettings(tool_choice="weather", temperature=0, max_tokens=200, extra_body={"stop": "."})
        agent = agents.Agent(name="guide", model=model(name, client), tools=[weather], model_settings=settings)
        question = "What is the weather in Paris?"
        streamed = agents.Runner.run_streamed(agent, question)
        async for _ in streamed.stream_events():
            pass
        for result in streamed, await agents.Runner.run(agent, question):
            runs.append({"steps": [item.type for item in result.new_items], "answer": result.final_output})
    print(json.dumps(runs))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
