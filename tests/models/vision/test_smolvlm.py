"""SmolVLM-256M-Instruct's real weights against transformers, through the OpenAI SDK."""

import pytest

from tests.cluster.launch import Cluster
from tests.drawings import red_circle
from tests.vision_cases import expected, openai_messages

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.models
@pytest.mark.timeout(1800)
def test_smolvlm_describes_an_image_as_transformers_does():
    want = expected()[MODEL]
    with Cluster(model=MODEL) as cluster:
        reply = cluster.client.chat.completions.create(
            model=MODEL,
            messages=openai_messages([red_circle(), "Describe this picture."]),
            temperature=0,
            max_tokens=len(want["steps"]),
            logprobs=True,
            top_logprobs=3,
            extra_body={"return_token_ids": True},
        )
    (choice,) = reply.choices
    assert choice.message.prompt_token_ids == want["token_ids"]
    assert choice.message.completion_token_ids == [step["ids"][0] for step in want["steps"]]
    for entry, step in zip(choice.logprobs.content, want["steps"], strict=True):
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(step["logprobs"], abs=0.05)
    assert choice.message.content.strip() == want["reply"].strip()
    assert "red" in choice.message.content.lower()
