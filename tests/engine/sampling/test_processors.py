"""Users' own logits processors, loaded by import path."""

import json

import pytest

from cleave import LogitsProcessor
from cleave.errors import CleaveError, InvalidRequest, StartupError


class Counting(LogitsProcessor):
    """Makes each token the one after the last, in steps of args["step"]."""

    def __init__(self, args, prompt_token_ids):
        super().__init__(args, prompt_token_ids)
        if args.get("step") == 0:
            raise ValueError("step must not be 0")
        self.last = prompt_token_ids[-1]

    def apply(self, logits):
        if self.args.get("copy"):
            return logits + 1
        logits[self.last + self.args["step"]] += 100
        return None

    def observe(self, token_id):
        self.last = token_id


class Unfinished(LogitsProcessor):
    pass


@pytest.fixture(scope="module")
def counting(rig):
    return rig.with_settings(logits_processors=("ThinkingBudgetLogitsProcessor", f"{__name__}:Counting"))


def count(on, args, **fields):
    return on.ids(on.always({}), prompt=[20], logits_processors_args=json.dumps(args), max_tokens=3, **fields)


def test_a_processor_sees_its_arguments_the_prompt_and_replayed_tokens(counting):
    assert count(counting, {"step": 2}) == [22, 24, 26]
    assert count(counting, {"step": 2}, replay=[50]) == [52, 54]


def test_a_processor_cannot_break_a_grammar(counting):
    assert counting.tokenizer.decode(count(counting, {"step": 1}, grammar='start: "z"')) == "z<|im_end|>"


@pytest.mark.parametrize(
    ("args", "kind", "message"),
    [
        ({"step": 0}, InvalidRequest, "Counting refuses logits_processors_args: step must not be 0"),
        ({}, CleaveError, "Counting failed: KeyError"),
        ({"copy": True}, CleaveError, "in place"),
    ],
)
def test_a_fault_in_a_processor_fails_only_its_request(counting, args, kind, message):
    with pytest.raises(CleaveError, match=message) as caught:
        count(counting, args)
    assert caught.type is kind
    assert count(counting, {"step": 1}) == [21, 22, 23]


@pytest.mark.parametrize("path", ["Nothing", "json:Nothing", "json:dumps", "", "a b", f"{__name__}:Unfinished"])
def test_a_bad_path_stops_the_start(rig, path):
    with pytest.raises(StartupError, match=f"--logits-processors {path} "):
        rig.with_settings(logits_processors=(path,))
