"""Answers a batch of questions in this process, with no server."""

from cleave import LLM, SamplingParams

questions = ["What is the capital of France?", "What is the capital of Japan?"]
conversations = [[{"role": "user", "content": question}] for question in questions]

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for result in llm.chat(conversations, SamplingParams(temperature=0, max_tokens=10)):
        print(result.outputs[0].text)
