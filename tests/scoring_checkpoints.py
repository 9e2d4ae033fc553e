"""Small rerankers, classifiers and embedders with seeded random weights, and the texts that they are given."""

import json

from tokenizers import Tokenizer, processors

from tests import tokenizers
from tests.checkpoints import bert_tensors, decoder_tensors, linear, save_tensors, tiny_config

MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
MMARCO = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"  # an XLM-RoBERTa
MPNET = "sentence-transformers/all-mpnet-base-v2"
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Café crème, 你好, 3.14159!",
    "",
]
LONG = " ".join(f"On day {day} the keeper of the lighthouse counted {day * 7 % 13} ships." for day in range(60))
TEXTS = [*DOCUMENTS[:3], "Hi", LONG[:500]]
CUT_TO = 41  # tokens
CUT_PAIRS = [(QUERY, LONG), (LONG[:300], "Hi"), (LONG[:200], LONG[:400]), (LONG[:400], LONG[:200])]
INSTRUCTION = "Find the passage that gives a number"

_ONE = {"id2label": {"0": "LABEL_0"}}
_THREE = {"id2label": {"0": "sad", "1": "calm", "2": "glad"}}
_FAIRSEQ = {"max_position_embeddings": 514, "pad_token_id": 1, "layer_norm_eps": 1e-5}
_XLM = _FAIRSEQ | {"model_type": "xlm-roberta", "type_vocab_size": 1}
MODELS = {
    "bert-reranker": ("BertForSequenceClassification", _ONE),
    "bert-classifier": ("BertForSequenceClassification", _THREE),
    "bert-tagger": ("BertForSequenceClassification", _THREE | {"problem_type": "multi_label_classification"}),
    "xlm-roberta-reranker": ("XLMRobertaForSequenceClassification", _XLM | _ONE),
    "roberta-classifier": ("RobertaForSequenceClassification", _XLM | {"model_type": "roberta"}),
    "xlm-roberta-embedder": ("XLMRobertaModel", _XLM),
    "mpnet-embedder": ("MPNetModel", _FAIRSEQ | {"model_type": "mpnet"}),
    "mpnet-reranker": ("MPNetForSequenceClassification", _FAIRSEQ | {"model_type": "mpnet"} | _ONE),
    "Qwen3-Reranker-tiny": ("Qwen3ForCausalLM", {}),
    "qwen3-classifier": ("Qwen3ForSequenceClassification", _THREE),
}
_MPNET_NAMES = {
    "self.query": "attn.q",
    "self.key": "attn.k",
    "self.value": "attn.v",
    "attention.output.dense": "attention.attn.o",
    "attention.output.LayerNorm": "attention.LayerNorm",
}


def scoring_checkpoint(name, parent):
    """Writes one of MODELS to a folder of that name."""
    (architecture, fields), folder = MODELS[name], parent / name
    decoder = architecture.startswith("Qwen3")
    config = tiny_config("qwen3" if decoder else "bert", architectures=[architecture], **fields)
    labels = len(config.get("id2label", "01")) if "Classification" in architecture else 0
    tokenizers.write_byte_level(folder, added=("<think>", "</think>", "yes", "no") if decoder else ())
    if decoder:
        tensors = decoder_tensors(config) | (linear("score", labels, config["hidden_size"]) if labels else {})
    else:
        tensors = _encoder_tensors(config, labels)
        _frame_texts(folder, segments=config["model_type"] == "bert")
    (folder / "config.json").write_text(json.dumps(config))
    save_tensors(tensors, folder)
    return folder


def _encoder_tensors(config, labels):
    kind, hidden = config["model_type"].removeprefix("xlm-"), config["hidden_size"]
    tensors = bert_tensors(config)
    if kind == "mpnet":
        del tensors["embeddings.token_type_embeddings.weight"]
        for old, new in _MPNET_NAMES.items():
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
        tensors |= linear("encoder.relative_attention_bias", 32, config["num_attention_heads"], gain=4)
    if not labels:
        return tensors
    first, last = ("bert.pooler.dense", "classifier") if kind == "bert" else ("classifier.dense", "classifier.out_proj")
    head = linear(first, hidden, hidden, bias=True) | linear(last, labels, hidden, bias=True, gain=2)
    return {f"{kind}.{name}": tensor for name, tensor in tensors.items()} | head


def _frame_texts(folder, segments):
    """The padding token's id is 1, so these frame a text with two others."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    begin, end = ((text, tokenizer.token_to_id(text)) for text in ("<|im_start|>", "</s>"))
    tokenizer.post_processor = (processors.BertProcessing if segments else processors.RobertaProcessing)(end, begin)
    tokenizer.save(str(folder / "tokenizer.json"))
