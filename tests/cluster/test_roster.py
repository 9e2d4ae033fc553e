"""Which members answer to a name, and what is said of those that do not fit."""

import time

import pytest

from cleave.cluster.roster import Roster
from cleave.cluster.ticket import Missing, Need
from cleave.errors import ModelNotFound
from cleave.settings import Settings
from tests.cluster.site import member


def chain(model, name, started=1):
    preprocessor = member("preprocessor", model=model, model_names=[name], started=started)
    return [preprocessor, *(member(*role, model=model, started=started) for role in [["postprocessor"], ["decode", 8]])]


def roster_of(members):
    roster = Roster(Settings(), "")
    roster.replace(members)
    return roster


def test_only_the_named_model_answers_even_while_it_cannot():
    old, new = chain("k1", "old"), chain("k2", "new", started=2)
    roster = roster_of(old + new)
    assert {roster.preprocessor("old").model_key for _ in range(50)} == {"k1"}
    assert roster.resolve("") == "old"

    roster.replace(old[:2] + new)
    assert not roster.superseded(old[0], "old", "decode")
    assert (roster.resolve("old"), roster.resolve("")) == ("old", "old")

    roster.replace(old[1:] + new)  # its preprocessor restarts
    with pytest.raises(Missing):
        roster.preprocessor(roster.resolve("old"))

    roster.replace(new)
    with pytest.raises(ModelNotFound):
        roster.resolve("old")
    assert roster.resolve("") == "new"


def test_the_default_stays_through_restarts_and_a_gateway_may_name_it():
    first, second = chain("k1", "first"), chain("k2", "second", started=2)
    roster = roster_of(first + second)
    roster.replace(chain("k1", "first", started=3) + second)
    assert {roster.resolve(name) for name in ("", "null", "default")} == {"first"}

    roster = Roster(Settings(default_model="second"), "")
    roster.replace(first + second)
    assert (roster.resolve(""), list(roster.names())) == ("second", ["second", "first"])
    roster.replace(first)
    with pytest.raises(Missing, match="second"):
        roster.resolve("")


def test_a_model_whose_members_all_died_is_waited_for_until_the_recovery_timeout(monkeypatch):
    first, second = chain("k1", "first"), chain("k2", "second", started=2)
    roster = roster_of(first + second)
    roster.replace(second, lost={each.peer.id for each in first})
    roster.replace(second)
    assert (roster.resolve(""), roster.resolve("first")) == ("first", "first")
    assert (roster.serves("first"), roster.serves("second")) == (False, True)
    later = time.monotonic() + 121
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert list(roster.names()) == ["second"]


@pytest.mark.parametrize(("deployment", "names"), [("old", ["second", "new"]), ("new", ["old", "second", "new"])])
def test_a_dead_model_gives_way_only_to_a_revision_of_its_own_deployment(deployment, names):
    old, second, new = chain("k1", "old"), chain("k2", "second", started=2), chain("k3", "new", started=3)
    old[0].deployment, second[0].deployment, new[0].deployment = "old", "second", deployment
    roster = roster_of(old + second)
    roster.replace(second, lost={each.peer.id for each in old})
    roster.replace(second + new)
    assert list(roster.names()) == names


def test_a_new_revision_of_one_name_takes_over():
    old, new = chain("k1", "chat"), chain("k2", "chat")
    roster = roster_of(old + new)
    assert {roster.preprocessor("chat").model_key for _ in range(100)} == {"k1", "k2"}
    roster.replace(old[:2] + new)
    assert roster.superseded(old[0], "chat", "decode")


@pytest.mark.parametrize(
    ("odd", "state", "named"),
    [
        (member("decode", 8, secret_tag="x"), "unusable", "--cluster-secret"),
        (member("postprocessor", secret_tag="x"), "unusable", "--cluster-secret"),
        (member("preprocessor", model_names=["chat"], secret_tag="x"), "unusable", "--cluster-secret"),
        (member("preprocessor", model_names=["chat"], max_model_len=500), "unusable", "--max-model-len is 500"),
        (member("preprocessor", model_names=["chat"], max_model_len=2000), "unusable", "--max-model-len is 2000"),
        (member("preprocessor", model_names=["chat"], model="other"), "unusable", "--model"),
        (member("decode", 8, model="other"), "unusable", "--model"),
        (member("decode", 8, max_model_len=500), "limited", "--max-model-len is 500"),
        (member("prefill", 8, "quantized"), "limited", "fingerprint"),
    ],
)
def test_a_member_that_does_not_fit_is_named_once_with_the_cause(odd, state, named, caplog):
    sound = chain("m", "chat")
    roster = roster_of([odd, *sound])
    for _ in range(2):
        roster.report_problems()
    (line,) = caplog.messages
    assert line.startswith(f"{odd.peer.id} is {state}. ") and named in line
    assert all(roster.preprocessor("chat") == sound[0] for _ in range(20))


def test_a_long_request_waits_for_a_large_worker_that_has_just_gone():
    *front, large = chain("m", "chat")
    roster = roster_of([*front, large])
    roster.replace([*front, member("decode", 8, max_model_len=500)])
    with pytest.raises(Missing, match="at least 600"):
        roster.require(Need("decode", "m", tokens=10, length=600))


def test_a_member_that_beats_but_fails_every_request_is_unusable_until_it_serves_one(monkeypatch):
    failures = roster_of([]).failures
    for now in (100, 103, 107):
        assert failures.problem("decode-1") is None
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        failures.note("decode-1", "decode-1 cannot be reached.")
    assert "cannot be reached" in failures.problem("decode-1").reason
    monkeypatch.setattr(time, "monotonic", lambda: 110)
    failures.clear("decode-1")
    assert failures.problem("decode-1") is None
