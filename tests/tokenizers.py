"""Small tokenizers of each kind, trained here and written into a checkpoint's folder.

Each writer takes further `special` tokens and plain `added` ones, and returns the number of tokens it wrote. Every
kind can spell any text, has the special tokens in SPECIAL, and ends a reply with <|im_end|>.
"""

import io
import json
from pathlib import Path

import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SPECIAL = ("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>")
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then the dog thinks about the fox.",
    "Hello world! How are you today? I am fine, thank you. What is the weather in Paris?",
    "system user assistant tool: think first, then answer with one short response.",
    'Call a tool with {"name": "get_weather", "arguments": {"city": "Paris", "days": 3}} and stop.',
    "One, two, three, four, five, six, seven, eight, nine, ten: 0 1 2 3 4 5 6 7 8 9.",
    "A server reads the prompt in one worker and writes the reply in another worker.",
    "你好，世界。思考已结束，开始回复。今天天气很好。",
    "Café, naïve, über; <b>bold</b> [list] a_b | c/d.",
] * 4
MERGES = 120


def write_byte_level(folder: Path, *, special=(), added=(), chat_template=CHATML) -> int:
    """A tokenizer.json like GPT-2's, Qwen's and Llama 3's."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=len(SPECIAL) + 256 + MERGES,
        special_tokens=list(SPECIAL),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return _save(tokenizer, folder, special, added, chat_template)


def write_sentencepiece_style(folder: Path, *, special=(), added=(), chat_template=CHATML, metaspace=False) -> int:
    """A tokenizer.json like Llama 2's: byte fallback, a space in front of the text, and BOS when asked for.

    Older files put that space there with a normalizer, and newer ones (`metaspace`) with a pre-tokenizer.
    """
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=90 + MERGES, show_progress=False)
    trained.train_from_iterator(CORPUS, trainer)
    learnt = json.loads(trained.to_str())["model"]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = [tuple(pair) for pair in learnt["merges"]]

    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", vocab["<s>"])])
    tokenizer.add_special_tokens(list(SPECIAL))
    return _save(tokenizer, folder, special, added, chat_template)


def write_sentencepiece_model(folder: Path, *, special=(), added=(), chat_template=CHATML, leading_space=False) -> int:
    """A bare tokenizer.model like ERNIE's, with the further tokens numbered after its pieces."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=len(SPECIAL) + 256 + 90 + MERGES,
        user_defined_symbols=list(SPECIAL[3:]),
        byte_fallback=True,
        character_coverage=1.0,
        add_dummy_prefix=leading_space,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    size = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).get_piece_size()
    further = {text: size + place for place, text in enumerate(_new(special, added))}
    (folder / "added_tokens.json").write_text(json.dumps(further))
    _write_config(folder, "Ernie4_5_Tokenizer", special, chat_template)
    return size + len(further)


def _new(special, added):
    return [text for text in dict.fromkeys([*special, *added]) if text not in SPECIAL]


def _save(tokenizer, folder, special, added, chat_template):
    tokenizer.add_tokens([AddedToken(text, special=text in special, normalized=False) for text in _new(special, added)])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    _write_config(folder, "PreTrainedTokenizerFast", special, chat_template)
    return tokenizer.get_vocab_size()


def _write_config(folder, tokenizer_class, special, chat_template):
    config = {
        "tokenizer_class": tokenizer_class,
        "bos_token": "<s>",
        "eos_token": "<|im_end|>",
        "unk_token": "<unk>",
        "additional_special_tokens": ["</s>", "<|im_start|>", *_new(special, ())],
    }
    if chat_template is not None:
        config["chat_template"] = chat_template
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
