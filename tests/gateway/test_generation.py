"""What the gateway makes of replies from two attempts, at a moment too short to kill a real worker in."""

from unittest.mock import MagicMock

from cleave.gateway.generation import Generation, _Progress
from cleave.v1.postprocessor_pb2 import Reply


def test_a_prompt_is_reported_once_when_an_attempt_ends_before_its_first_token():
    generation = Generation(*(MagicMock() for _ in range(5)))
    generation._unfinished = 1
    choice = _Progress(generation, prompt=0, index=0)

    choice.receive(Reply(delta={"prompt": {"text": "Hello"}}))
    choice.receive(Reply(delta={"prompt": {"text": "Hello"}, "token_ids": [7]}))

    deltas = generation.take().deltas
    assert [(delta.prompt.text, delta.token_ids) for delta in deltas] == [("Hello", []), ("", [7])]
