"""Text made token by token equals the tokenizers library's decode of the whole."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from cleave.checkpoint.source import open_checkpoint
from cleave.settings import Settings
from cleave.v1.inference_pb2 import LENGTH, STOP
from tests.cluster.launch import SMOL
from tests.postprocessor.replies import Replier

WORDS = [" ", "  ", "\n", "Hello", " the", " world", "你好", "é", "🦙", "<|im_start|>", "<s>", "<"]
TEXTS = st.lists(st.sampled_from(WORDS) | st.text(st.characters(codec="utf-8"), max_size=3), max_size=12).map("".join)


@pytest.fixture(scope="module")
def published():
    return Replier(open_checkpoint(Settings(model=SMOL), weights=False))


@pytest.fixture(scope="module", params=["byte_level", "spaced", "published"])
def pair(request):
    model = request.getfixturevalue(request.param)
    return model, Tokenizer.from_file(str(model.checkpoint.folder / "tokenizer.json"))


@given(text=TEXTS, skip=st.booleans())
def test_any_text_equals_the_whole_decode(pair, text, skip):
    model, reference = pair
    token_ids = reference.encode(text, add_special_tokens=False).ids
    reply = model.reply(*token_ids, reporting={"skip_special_tokens": skip})
    assert reply.text == reference.decode(token_ids, skip_special_tokens=skip)


@given(token_ids=st.lists(st.integers(0, 380), max_size=30))
def test_any_tokens_equal_the_whole_decode_even_where_they_are_not_utf8(byte_level, token_ids):
    reference = Tokenizer.from_file(str(byte_level.checkpoint.folder / "tokenizer.json"))
    token_ids += byte_level.encode(".")
    assert byte_level.reply(*token_ids).text == reference.decode(token_ids)


def test_a_character_comes_whole_with_its_last_byte(model):
    deltas = model.deltas(model.encode("a🦙".encode()))
    assert [delta.text for delta in deltas] == ["a", "", "", "", "🦙"]


@pytest.mark.parametrize("ended", [True, False])
def test_a_character_cut_off_by_the_end_is_dropped(model, ended):
    reply = model.reply("a好".encode()[:-1], ended=ended)
    assert (reply.text, reply.finish) == ("a", STOP if ended else LENGTH)
    assert len(reply.token_ids) == 3 + ended


def test_a_completion_keeps_its_leading_space_and_a_chat_does_not(spaced, byte_level):
    assert spaced.reply("  Hello", continues_text=True).text == "  Hello"
    assert spaced.reply("  Hello").text == " Hello"
    assert byte_level.reply("  Hello").text == "  Hello"


@pytest.mark.parametrize("reasoning", [None, {"parser": "think"}])
def test_the_end_token_is_counted_but_is_not_text(model, reasoning):
    reply = model.reply(b"Hi", reasoning=reasoning, reporting={"skip_special_tokens": False})
    assert (reply.text, reply.token_ids) == ("Hi", [*model.encode(b"Hi"), model.end])
    shown = {"skip_special_tokens": False, "include_stop_str_in_output": True}
    assert model.reply("Hi", reasoning=reasoning, reporting=shown).text == "Hi<|im_end|>"


@pytest.mark.parametrize("reasoning", [None, {"parser": "think"}])
@pytest.mark.parametrize(("include", "text"), [(False, "a"), (True, "a<")])
def test_a_stop_token_is_text_only_when_asked_for(model, reasoning, include, text):
    letter, stop = model.encode(b"a<")
    deltas = model.deltas(
        [letter, stop],
        reasoning=reasoning,
        sampling={"stop_token_ids": [stop]},
        reporting={"include_stop_str_in_output": include},
    )
    assert "".join(delta.text for delta in deltas) == text
    assert (deltas[-1].finish_reason, deltas[-1].stop_token_id) == (STOP, stop)
