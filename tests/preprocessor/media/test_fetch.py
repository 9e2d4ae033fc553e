"""Which URLs are read, and the limits on reading them."""

import base64
import gzip
import itertools
import time
from urllib.parse import quote

import pytest

from cleave.errors import InvalidRequest, StartupError
from cleave.preprocessor.media.fetch import MediaFetcher

BODY = bytes(range(256)) * 2
DIGITS = base64.b64encode(BODY).decode()


def fetch(url, *hosts, limit=1000, seconds=60):
    return MediaFetcher(hosts, limit).fetch(url, time.monotonic() + seconds)


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{DIGITS}",
        f" DATA:image/PNG;charset=utf-8;BASE64,{DIGITS}\n",
        f"data:;base64,{DIGITS.rstrip('=')}",
        f"data:image/png;base64,{quote(DIGITS, safe='')}",
        "data:image/png;base64," + base64.encodebytes(BODY).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(BODY).decode(),
    ],
    ids=["plain", "capitals", "unpadded", "percent-encoded", "wrapped", "url-safe"],
)
def test_data_url_is_read_as_clients_write_it(url):
    assert fetch(url, limit=len(BODY)) == BODY


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("data:image/png;base64", "must have the form"),
        ("data:image/png,abc", "must have the form"),
        (f"data:image/png;base64,b'{DIGITS}'", "not valid base64"),
        ("data:image/png;base64,图片", "not valid base64"),
        ("data:image/png;base64," + "A" * 1336, "larger than 1000 bytes"),
        ("", "must begin with"),
        (DIGITS, "must begin with"),
        ("http://[", "malformed|not among"),
        ("http://127.0.0.1:99999/", "malformed"),
        ("http:///picture.png", "not among"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_url_is_refused_with_the_cause(url, message):
    with pytest.raises(InvalidRequest, match=message):
        fetch(url)


def test_local_file_is_never_read(site, tmp_path):
    path = tmp_path / "picture.png"
    path.write_bytes(BODY)
    for url in (str(path), path.as_uri(), site.redirect("/", f"file://{site.host}{path}")):
        with pytest.raises(InvalidRequest, match="must begin with data:"):
            fetch(url, site.host)


def test_no_host_is_allowed_by_default(site):
    with pytest.raises(InvalidRequest, match="allowed-media-domains"):
        fetch(site.page("/", BODY))
    assert site.asked == []


def test_allowed_host_is_fetched_on_any_port_unless_one_is_given(site, other_site):
    url = site.page("/", BODY)
    assert fetch(url, "127.0.0.1") == fetch(url, site.host) == BODY
    assert fetch(url.replace("http://127.0.0.1", "HTTP://LocalHost"), "LOCALHOST") == BODY
    with pytest.raises(InvalidRequest, match="not among"):
        fetch(url, other_site.host)


@pytest.mark.parametrize("form", ["http://localhost@{}/", "http://localhost:80@{}/", "http://{}/#@localhost/"])
def test_allowed_name_elsewhere_in_the_url_allows_nothing(site, form):
    site.page("/", BODY)
    with pytest.raises(InvalidRequest, match="not among"):
        fetch(form.format(site.host), "localhost")
    assert site.asked == []


def test_redirect_is_followed_only_to_an_allowed_host(site, other_site):
    site.redirect("/second", other_site.page("/", BODY))
    url = site.redirect("/first", "second")
    with pytest.raises(InvalidRequest, match="not among"):
        fetch(url, site.host)
    assert other_site.asked == []
    assert fetch(url, site.host, other_site.host) == BODY


def test_redirect_loop_ends(site):
    with pytest.raises(InvalidRequest, match="redirects more than 5 times"):
        fetch(site.redirect("/", "/"), site.host)


def test_failed_download_names_the_host_but_not_the_url(site):
    for url, message in [
        (site.page("/a?key=secret", status=404), "127.0.0.1 answered with status 404"),
        (site.page("/b?key=secret", BODY, headers="Content-Length: 600\r\n"), "from 127.0.0.1 failed"),
        (site.raw("/c?key=secret", []), "from 127.0.0.1 failed"),
    ]:
        with pytest.raises(InvalidRequest, match=message) as raised:
            fetch(url, site.host)
        assert "secret" not in raised.value.message


def test_large_body_is_refused_whether_declared_or_endless(site):
    declared = site.page("/declared", headers="Content-Length: 1001\r\n")
    endless = site.raw("/endless", itertools.chain([b"HTTP/1.0 200 OK\r\n\r\n"], itertools.repeat(BODY)))
    for url in (declared, endless):
        with pytest.raises(InvalidRequest, match="larger than 1000 bytes"):
            fetch(url, site.host)


def test_compressed_body_is_not_inflated(site):
    packed = gzip.compress(bytes(500_000))
    assert fetch(site.page("/", packed, headers="Content-Encoding: gzip\r\n"), site.host) == packed


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nName: ", b"HTTP/1.0 200 OK\r\n\r\n"], ids=["headers", "body"])
def test_server_that_drips_is_given_up_on(site, start):
    def drip():
        yield start
        while not site.closing.wait(0.05):
            yield b"x"

    with pytest.raises(InvalidRequest, match="took too long"):
        fetch(site.raw("/", drip()), site.host, seconds=0.3)


async def test_fetching_works_inside_a_running_loop(site):
    assert fetch(site.page("/", BODY), site.host) == BODY


@pytest.mark.parametrize("entry", ["https://example.com", "example.com/pictures", "*.example.com", "a.com,b.com", ""])
def test_setting_that_is_not_a_host_is_refused_at_start(entry):
    with pytest.raises(StartupError, match="takes one host"):
        MediaFetcher([entry], 1000)
