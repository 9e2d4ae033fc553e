"""A tool loop in the OpenAI Agents SDK, over both APIs, whole and streamed. Prints what happened as JSON."""

import asyncio
import json
import sys
from typing import Literal

import agents
from openai import AsyncOpenAI
from pydantic import BaseModel

agents.set_tracing_disabled(True)


class Report(BaseModel):
    weather: Literal["snowing", "sunny"]


# A model this small has to be told to call, and would then go on calling. So the tool works once.
@agents.function_tool(is_enabled=lambda run, _: not run.context)
def weather(run: agents.RunContextWrapper[list[str]], city: Literal["Paris", "Rome"]) -> str:
    """Tells the weather in a city."""
    run.context.append(city)
    return f"It is snowing in {city}."


async def main(url, name):
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    runs = []
    for model in agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel:
        settings = agents.ModelSettings(tool_choice="weather", temperature=0, max_tokens=200)
        agent = agents.Agent(
            name="guide", model=model(name, client), tools=[weather], model_settings=settings, output_type=Report
        )
        question = "What is the weather in Paris?"
        streamed = agents.Runner.run_streamed(agent, question, context=[])
        async for _ in streamed.stream_events():
            pass
        for result in streamed, await agents.Runner.run(agent, question, context=[]):
            runs.append({"steps": [item.type for item in result.new_items], "answer": result.final_output.weather})
    print(json.dumps(runs))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
