"""The readiness gate through a change of the model's revision."""

import pytest

from cleave.cluster.gate import may_replace_others
from cleave.v1.cluster_pb2 import Member


def member(text):
    role, key, *state = text.split(":")
    return Member(role=role, model_key=key, draining=bool(state))


@pytest.mark.parametrize(
    ("me", "others", "ready"),
    [
        ("decode:new", "preprocessor:new postprocessor:new decode:old", True),
        ("decode:new", "preprocessor:new postprocessor:old", False),
        ("decode:new", "preprocessor:new:draining postprocessor:new", False),
        ("prefill:new", "preprocessor:new", True),
        ("prefill:new", "preprocessor:old postprocessor:new", False),
        ("preprocessor:new", "gateway: postprocessor:new", False),
        ("preprocessor:new", "gateway: prefill:new preprocessor:old", True),
        ("postprocessor:new", "decode:new prefill:old", False),
        ("postprocessor:new", "decode:new prefill:old:draining", True),
        ("postprocessor:new", "decode:new:draining", False),
    ],
)
def test_a_member_is_ready_once_old_ones_of_its_role_can_go(me, others, ready):
    assert may_replace_others(member(me), map(member, [me, *others.split()])) is ready
