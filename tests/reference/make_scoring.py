"""Writes what transformers computes, in float32, for the rerankers, classifiers and embedders that the tests run.

From the repository's root, in an environment with torch, transformers, sentence-transformers, sentencepiece and
ml_dtypes:

    python -m tests.reference.make_scoring
"""

import json
import tempfile
from pathlib import Path

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests import scoring_checkpoints as given
from tests.reference.make_models import load, rounded

PAIRS = [(given.QUERY, document) for document in given.DOCUMENTS]


def encoded(tokenizer, model, texts, **options):
    segments = model.config.model_type == "bert"
    return tokenizer(*([text] for text in texts), return_token_type_ids=segments, return_tensors="pt", **options)


def classifier(name):
    tokenizer, model = AutoTokenizer.from_pretrained(name), load(name, AutoModelForSequenceClassification)

    def case(*texts, **options):
        inputs = encoded(tokenizer, model, texts, **options)
        return {"prompt": inputs["input_ids"][0].tolist(), "logits": rounded(model(**inputs).logits[0])}

    if model.config.num_labels > 1:
        return {"texts": [case(text) for text in given.TEXTS]}
    cut = [case(*pair, truncation=True, max_length=given.CUT_TO) for pair in given.CUT_PAIRS]
    return {"pairs": [case(*pair) for pair in PAIRS], "cut": cut}


def embedder(name, texts=given.TEXTS):
    """The first token's state, normalized."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    states = [model(**encoded(tokenizer, model, [text])).last_hidden_state[0, 0] for text in texts]
    return [rounded(state / state.norm()) for state in states]


def qwen3_reranker(name):
    """As its model card says: three parts that are tokenized apart, of which only the middle one is cut."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), load(name)
    before = tokenizer.encode(
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    )
    after = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")

    def case(query, document, task="Given a web search query, retrieve relevant passages that answer the query"):
        middle = tokenizer.encode(f"<Instruct>: {task}\n<Query>: {query}\n<Document>: {document}")
        prompt = before + middle[: 400 - len(before) - len(after)] + after
        answers = model(torch.tensor([prompt])).logits[0, -1, tokenizer.convert_tokens_to_ids(["no", "yes"])]
        return {"prompt": prompt, "logits": rounded(answers.diff()), "score": float(answers.softmax(0)[1])}

    return {
        "pairs": [case(*pair) for pair in PAIRS],
        "instructed": case(*PAIRS[1], given.INSTRUCTION),
        "cut_to_400": case(given.QUERY, given.LONG),
    }


def references(parent):
    for name in given.MODELS:
        make = embedder if "embedder" in name else qwen3_reranker if "Qwen3-Reranker" in name else classifier
        yield name, make(given.scoring_checkpoint(name, parent))
    predicted = CrossEncoder(given.MARCO, device="cpu").predict([*PAIRS, (given.QUERY, given.LONG)])
    yield given.MARCO, classifier(given.MARCO) | {"cross_encoder": rounded(predicted)}
    yield given.MMARCO, classifier(given.MMARCO)
    texts = [given.TEXTS[2], given.LONG]
    yield given.MPNET, list(map(rounded, SentenceTransformer(given.MPNET, device="cpu").encode(texts)))
    yield given.XLM_ROBERTA, embedder(given.XLM_ROBERTA, [given.TEXTS[2], "A <pad> in the text. " + given.TEXTS[4]])


if __name__ == "__main__":
    with torch.inference_mode(), tempfile.TemporaryDirectory() as folder:
        lines = [f'"{name}":{json.dumps(value, separators=(",", ":"))}' for name, value in references(Path(folder))]
    (Path(__file__).parent / "scoring.json").write_text("{" + ",\n".join(lines) + "}\n")
