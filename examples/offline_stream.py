"""Streams a completion from a model in this process."""

import asyncio

from cleave import AsyncLLM, SamplingParams


async def main() -> None:
    async with AsyncLLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
        async for result in llm.generate("One, two, three,", SamplingParams(temperature=0, max_tokens=8)):
            print(result.outputs[0].text, end="", flush=True)
    print()


asyncio.run(main())
