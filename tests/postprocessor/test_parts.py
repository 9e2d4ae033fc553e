"""A reply in several parts: texts and runs of image tokens, in order."""

import pytest

from cleave.errors import StartupError
from cleave.postprocessor.core import Postprocessor
from cleave.settings import Settings
from cleave.v1.inference_pb2 import LENGTH


def test_text_image_text_gives_two_different_texts(painter):
    image = painter.image_ids[:3]
    reply = painter.reply("Before.", *image, "After.", *reversed(image))
    assert reply.parts == ["Before.", image, "After.", image[::-1]]
    assert reply.text == "Before.After."


def test_each_text_is_decoded_from_its_own_tokens(painter):
    image, good = painter.image_ids[:1], "好".encode()
    second = "Hello" if painter.tokenizer.strips_leading_space else " Hello"
    assert painter.reply(b"a", good[:2], *image, " Hello").parts == ["a", image, second]


def test_held_text_comes_before_the_image(painter):
    image = painter.image_ids[:2]
    for held in ("EN", "<thi", "<tool", "a\n"):
        reply = painter.reply(held.encode(), *image, "D", sampling={"stop": ["END"]}, reasoning={}, tool_use={})
        assert reply.parts == [held, image, "D"]


def test_a_image_that_max_tokens_cuts_is_still_a_part(painter):
    reply = painter.reply("a", *painter.image_ids, ended=False)
    assert (reply.parts, reply.finish) == (["a", painter.image_ids], LENGTH)


def test_image_tokens_in_reasoning_make_no_part(painter):
    reply = painter.reply(b"a", *painter.image_ids[:2], "</think>", "b", reasoning={"state": "OPEN"})
    assert (reply.reasoning, reply.parts, reply.reasoning_tokens) == ("a", ["b"], 3)


def test_there_are_no_parts_unless_the_server_asks_for_them(model):
    assert model.reply("a").parts == []


@pytest.mark.parametrize("ids", ["9-3", "100-100000"])
def test_image_ids_outside_the_vocabulary_end_start_up(byte_level, ids):
    with pytest.raises(StartupError, match=f"--image-token-ids {ids}"):
        Postprocessor(Settings(enable_mm_output=True, image_token_ids=ids), byte_level.checkpoint)
