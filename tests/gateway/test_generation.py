"""What the gateway makes of replies from two attempts, at a moment too short to kill a real worker in."""

from unittest.mock import MagicMock

from cleave.gateway.generation import Generation, _ChoiceProgress, _Run
from cleave.v1.cluster_pb2 import Member
from cleave.v1.postprocessor_pb2 import Reply


def test_a_prompt_is_reported_once_when_an_attempt_ends_before_its_first_token():
    generation = Generation(MagicMock(model="m", preparer=Member(), adapter=b""), *(MagicMock() for _ in range(4)))
    choice = _ChoiceProgress(generation, prompt=0, index=0)
    generation._choices, generation._unfinished, choice.run = [[choice]], 1, _Run(MagicMock(), [choice])

    choice.receive(Reply(delta={"prompt": {"text": "Hello"}}))
    choice.receive(Reply(delta={"prompt": {"text": "Hello"}, "token_ids": [7]}))

    deltas = generation.take().deltas
    assert [(delta.prompt.text, delta.token_ids) for delta in deltas] == [("Hello", []), ("", [7])]
