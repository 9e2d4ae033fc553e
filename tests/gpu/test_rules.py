"""The host sampler's own tests of penalties, endings, budgets, grammars and processors, run on the kernels."""

from functools import cache

import pytest

from cleave.ops.sampling import Ask
from tests.engine.sampling.conftest import either, rig, spelled  # noqa: F401
from tests.engine.sampling.test_forcing import *  # noqa: F403
from tests.engine.sampling.test_grammar import *  # noqa: F403
from tests.engine.sampling.test_processors import *  # noqa: F403
from tests.engine.sampling.test_sampler import *  # noqa: F403

# Many draws for the interpreter, and nothing of the kernels that the others leave out.
del test_a_marker_in_a_calls_string_opens_no_reasoning_but_one_after_the_call_does  # noqa: F821
del test_a_replay_carries_on_as_the_first_attempt_did  # noqa: F821


@pytest.fixture(scope="session")
def choose(gpu_ops):
    ops = gpu_ops()
    sampler_for = cache(ops.sampler)

    def choose(logits, rules):
        (result,) = sampler_for(len(logits)).begin(ops.tensors.from_numpy(logits[None]), [Ask(0, rules)])()
        if isinstance(result, Exception):
            raise result
        return result

    return choose
