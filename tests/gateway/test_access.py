"""Keys and rates, on a clock that the test moves."""

import re

import pytest

from cleave.errors import RateLimited, StartupError, Unauthenticated
from cleave.gateway.access import Access, Caller
from cleave.settings import Settings


def caller(key, **settings):
    return Access(Settings(**settings)).identify(f"Bearer {key}".encode())


@pytest.mark.parametrize(
    "header", [b"", b"Bearer", b"Bearer ", b"one", b"Basic one", b"Bearer on", b"Bearer ONE", b"Bearer \xff"]
)
def test_anything_but_a_whole_key_is_refused(header):
    with pytest.raises(Unauthenticated):
        Access(Settings(api_key=("one", "two"))).identify(header)


def test_the_scheme_s_case_and_a_key_file_s_newline_do_not_matter():
    assert Access(Settings(api_key=("one", "two\r\n"))).identify(b"bearer  two") == caller("two", api_key=("two",))


def test_a_name_is_one_word_that_follows_the_key_and_not_its_place():
    one, two = (caller(key, api_key=("one", "two")).name for key in ("one", "two"))
    assert caller("one", api_key=("three", "two", "one")).name == one != two
    assert re.fullmatch("[a-z0-9-]+", one)


def test_no_salt_leads_into_another_caller_s_cache():
    callers = [caller(key, admin_api_key=("one", "two")) for key in ("one", "two", "none")]
    callers.append(caller("one", api_key=("one",), share_prefix_cache=True))
    salts = {"", ":", *(each.name for each in callers), *(each.salted(salt) for each in callers for salt in ("", ":"))}
    assert len({each.salted(salt) for each in callers for salt in salts}) == len(callers) * len(salts)


def test_an_admin_key_alone_locks_nothing():
    assert caller("root", admin_api_key=("root",)).admin
    assert caller("other", admin_api_key=("root",)) == Caller()
    assert not caller("one", api_key=("one",), admin_api_key=("root",)).admin


def test_an_empty_key_stops_the_start():
    with pytest.raises(StartupError, match="--api-key is empty"):
        Access(Settings(api_key=("",)))


def test_an_allowance_refills_steadily_up_to_one_minute_s_worth():
    now = 0.0
    access = Access(Settings(api_key=("one", "two"), rate_limit=3), lambda: now)

    def spend(name):
        for count in range(10):
            try:
                access.charge(Caller(str(name)))
            except RateLimited as error:
                return count, error.retry_after
        raise AssertionError("never refused")

    assert spend(0) == (3, 20)
    assert spend(1) == (3, 20)
    now = 15.0
    assert spend(0) == (0, 5)
    now = 20.0
    assert spend(0) == (1, 20)
    now = 3600.0
    assert spend(0) == (3, 20)
