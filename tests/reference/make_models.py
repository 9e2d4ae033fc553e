"""Writes what transformers and sentence-transformers compute, in float32, for the models that the tests run.

From the repository's root, in an environment with torch, transformers, sentence-transformers and ml_dtypes:

    python -m tests.reference.make_models [families] [smollm2] [minilm] [granite] [smollm3]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from tests.checkpoints import FAMILIES, tiny_checkpoint

STORY = (
    "On day {day} the keeper of the lighthouse counted {ships} ships, trimmed the lamp, "
    "and wrote to her brother about the {weather} weather. "
)
WEATHER = ("calm", "foggy", "stormy", "bright", "bitter")
SENTENCES = [
    "A cat sleeps on the warm windowsill.",
    "Prefill and decode run in separate workers.",
    "Hi",
    "Café crème, 你好, 3.14159!",
]


def story(days):
    return "".join(STORY.format(day=day, ships=day * 7 % 13, weather=WEATHER[day % 5]) for day in range(1, days + 1))


def load(model, kind=AutoModelForCausalLM):
    loaded, report = kind.from_pretrained(model, dtype=torch.float32, output_loading_info=True)
    assert not report["unexpected_keys"], report
    assert all(name.startswith("pooler.") for name in report["missing_keys"]), report
    return loaded.eval()


def rounded(values):
    return [round(float(value), 5) for value in values]


def greedy(model, prompt, count):
    """`margins` are the leads over the runner-up; `others` are the first step's next best ids and logprobs."""
    steps, cache, fed = [], None, prompt
    for _ in range(count):
        output = model(torch.tensor([fed]), past_key_values=cache, use_cache=True, logits_to_keep=1)
        steps.append(output.logits[0, -1].log_softmax(-1).topk(6))
        cache, fed = output.past_key_values, [int(steps[-1].indices[0])]
    return {
        "prompt": prompt,
        "tokens": [int(step.indices[0]) for step in steps],
        "logprobs": rounded(step.values[0] for step in steps),
        "margins": rounded(step.values[0] - step.values[1] for step in steps),
        "others": [steps[0].indices[1:].tolist(), rounded(steps[0].values[1:])],
    }


def real(name, texts, question, count):
    tokenizer, model = AutoTokenizer.from_pretrained(name), load(name)
    chat = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in [*texts, chat]]
    return {"model": name, "cases": [greedy(model, prompt, count) for prompt in prompts]}


def smollm2():
    texts = ["The", "The capital of France is", story(4), story(36)]
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    return real("HuggingFaceTB/SmolLM2-135M-Instruct", texts, question, 16)


def granite():
    question = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why is the sky blue?"}]
    return real("ibm-granite/granite-3.1-1b-a400m-instruct", ["The capital of France is", story(3)], question, 12)


def smollm3():
    question = [
        {"role": "system", "content": "Be brief. /system_override"},
        {"role": "user", "content": "What is 6*7?"},
    ]
    return real("HuggingFaceTB/SmolLM3-3B", ["The capital of France is"], question, 6)


def minilm():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, texts = SentenceTransformer(name, device="cpu"), [*SENTENCES, story(7)]
    cases = [
        {"text": text, "prompt": model.tokenizer.encode(text), "embedding": rounded(embedding)}
        for text, embedding in zip(texts, model.encode(texts), strict=True)
    ]
    return {"model": name, "cases": cases}


def families():
    prompts = [np.random.RandomState(length).randint(5, 512, length).tolist() for length in (1, 19, 300)]
    expected = {"prompts": prompts}
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            tiny_checkpoint(family, Path(folder))
            if family == "bert":
                model = load(folder, AutoModel)
                expected[family] = [rounded(model(torch.tensor([ids])).last_hidden_state[0, -1]) for ids in prompts]
                continue
            model = load(folder)
            expected[family] = [greedy(model, prompt, 8) for prompt in prompts]
            for case in expected[family]:
                del case["prompt"]
    return expected


if __name__ == "__main__":
    makers = {maker.__name__: maker for maker in (families, smollm2, minilm, granite, smollm3)}
    with torch.inference_mode():
        for name in sys.argv[1:] or makers:
            text = json.dumps(makers[name](), ensure_ascii=False, separators=(",", ":"))
            (Path(__file__).parent / f"{name}.json").write_text(text.replace("},", "},\n") + "\n", encoding="utf-8")
