"""A source is asked only where that is quicker than computing."""

import pytest

from cleave.kv.sources.base import BlockSource, MissingKV
from cleave.kv.sources.choice import SourceChoice
from cleave.kv.sources.rate import Rate
from cleave.kv.sources.shunning import Shunning
from cleave.v1.job_pb2 import Job

MISSING = MissingKV(Job(), [0] * 1601, [], 0, range(100))


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def measured(seconds, tokens=1600, clock=None):
    rate = Rate(clock or Clock())
    for each in () if seconds is None else (50 * seconds, seconds, seconds):  # the first opened a connection
        rate.record(tokens, each)
    return rate


class Source(BlockSource):
    fetch = None

    def __init__(self, name, rate):
        self.name, self.rate, self.computes = name, rate, name == "prefill"


def chosen(missing=MISSING, *, streams=0, local=16, **rates):
    sources = [Source(name, rate) for name, rate in rates.items()]
    offers, reason = SourceChoice(measured(0.16, tokens=256), 16, local).choose(sources, missing, streams)  # 1 s in all
    return [offer.source.name for offer in offers] or reason


def test_the_quickest_goes_first_and_prefill_last():
    rates = {"disk": measured(0.5), "slow": measured(2), "peer": measured(0.1), "prefill": measured(0.01)}
    assert chosen(**rates) == ["peer", "disk", "prefill"]


@pytest.mark.parametrize(
    ("missing", "options", "expected"),
    [
        (MISSING, {}, "quicker"),
        (MISSING, {"streams": 2}, ["prefill"]),
        (MISSING, {"local": 0}, ["prefill"]),
        (MISSING, {"local": 1600, "streams": 2}, "short"),
        (MISSING._replace(lacks_pixels=True), {"local": 1600}, ["prefill"]),
    ],
)
def test_a_prompt_stays_here_if_its_transfer_alone_costs_more_than_it_would_cost_all_streams(
    missing, options, expected
):
    assert chosen(missing, prefill=measured(2.5), **options) == expected


def test_a_slow_source_is_tried_again_later_and_at_another_size():
    rate = measured(2, clock=(clock := Clock()))
    assert chosen(disk=rate) == "quicker"
    assert chosen(MISSING._replace(blocks=range(1000)), disk=rate) == ["disk"]
    clock.now = 61
    assert chosen(disk=rate) == ["disk"]


def test_a_holder_that_keeps_failing_is_asked_ever_less_often_until_it_delivers():
    shunned, asked = Shunning(clock := Clock()), []
    for clock.now in range(1000):
        if "holder" not in shunned:
            asked.append(clock.now)
            for _ in range(3):  # fetches at once
                shunned.failed("holder")
    assert asked == [0, 5, 15, 35, 75, 155, 315, 635, 955] and "other" not in shunned
    shunned.delivered("holder")
    shunned.failed("holder")
    clock.now += 5
    assert "holder" not in shunned
