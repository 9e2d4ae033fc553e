"""Keys and rates, on a clock that the test moves."""

import pytest

from cleave.errors import RateLimited, StartupError, Unauthenticated
from cleave.gateway.access import Access
from cleave.settings import Settings


@pytest.mark.parametrize(
    "header", [b"", b"Bearer", b"Bearer ", b"one", b"Basic one", b"Bearer on", b"Bearer ONE", b"Bearer \xff"]
)
def test_anything_but_a_whole_key_is_refused(header):
    with pytest.raises(Unauthenticated):
        Access(Settings(api_key=("one", "two"))).identify(header)


def test_the_scheme_s_case_and_a_key_file_s_newline_do_not_matter():
    assert Access(Settings(api_key=("one", "two\r\n"))).identify(b"bearer  two") == 1


def test_an_empty_key_stops_the_start():
    with pytest.raises(StartupError, match="--api-key is empty"):
        Access(Settings(api_key=("",)))


def test_an_allowance_refills_steadily_up_to_one_minute_s_worth():
    now = 0.0
    access = Access(Settings(api_key=("one", "two"), rate_limit=3), lambda: now)

    def spend(caller):
        for count in range(10):
            try:
                access.charge(caller)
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
