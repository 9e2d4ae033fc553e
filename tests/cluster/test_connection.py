"""Redis with a password, TLS or Sentinel, and the Redis servers and URLs that will not do."""

import asyncio
import contextlib
import re
import socketserver
import threading

import pytest

from cleave.cluster.preflight import check_redis
from cleave.cluster.service import new_member
from cleave.cluster.store import Store, StoreUnreachable
from cleave.errors import StartupError
from cleave.rpc.secret import tls_identity
from cleave.settings import Settings
from tests.cluster.launch import Process, Redis, free_port, until


@contextlib.asynccontextmanager
async def store_at(url):
    store = Store(Settings(redis_url=url))
    try:
        yield store
    finally:
        await store.close()


async def assert_works(store):
    member = new_member("gateway")
    await store.beat(member)
    assert member in await store.members()


async def refusal(url):
    with pytest.raises(StartupError) as error:
        await check_redis(Settings(redis_url=url), wait=0)
    assert "hunter2" not in error.value.message
    assert "\n" not in error.value.message
    return error.value.message


async def test_a_password_is_used_and_a_wrong_one_ends_the_start():
    with Redis(password="right") as redis:
        async with store_at(redis.url) as store:
            await assert_works(store)
        assert "refused the credentials" in await refusal(redis.url.replace("right", "hunter2"))
        assert "refused the credentials" in await refusal(redis.url.replace(":right@", ""))


async def test_each_missing_right_is_refused_and_the_advice_is_enough():
    gaps = {
        "resetchannels": "channel",
        "resetkeys": "key",
        "resetkeys ~other:*": "key",
        "-@scripting": "script",
        "-evalsha": "evalsha",
        "-subscribe": "subscribe",
        "-publish": "publish",
        "-zadd": "zadd",
        "-time": "time",
        "-@write": "del",
    }
    with Redis() as redis:
        url = redis.url.replace("//", "//app:hunter2@")
        for gap, named in gaps.items():
            redis.client.execute_command(f"ACL SETUSER app reset on >hunter2 ~* &* +@all {gap}")
            cause, advice = re.fullmatch("(.*) Grant it with: (.*)", await refusal(url)).groups()
            assert named in cause
        redis.client.execute_command("ACL SETUSER app reset on >hunter2")
        redis.client.execute_command(advice.replace("NAME", "app"))
        redis.client.flushall()
        await check_redis(Settings(redis_url=url), wait=0)
        assert redis.client.keys() == []
        async with store_at(url) as store:
            await assert_works(store)


@pytest.mark.parametrize(
    ("arguments", "suffix", "named"),
    [
        ((), "/99", "DB index is out of range"),
        (("--replicaof", "127.0.0.1", "{unused}"), "", "read-only replica"),
        (("--cluster-enabled", "yes", "--cluster-port", "{unused}"), "", "Redis Cluster"),
        (("--maxmemory", "1"), "", "maxmemory"),
        (("--min-replicas-to-write", "1"), "", "replicas"),
        (("--rename-command", "EVALSHA", ""), "", "unknown command"),
    ],
)
async def test_a_redis_that_will_not_do_is_refused(tmp_path, arguments, suffix, named):
    with Redis(
        "--dir", tmp_path, *(word.format(unused=free_port()) for word in arguments), password="hunter2"
    ) as redis:
        assert named in await refusal(redis.url + suffix)


@pytest.mark.parametrize(
    ("answer", "named"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "is not Redis"),
        (b"SSH-2.0-hunter2\r\n", "is not Redis"),
        (b"", "No Redis"),
    ],
)
async def test_something_else_on_the_port_is_refused(answer, named):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(4096)
            self.request.sendall(answer)

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        assert named in await refusal(f"redis://:hunter2@127.0.0.1:{server.server_address[1]}")
        server.shutdown()


async def test_a_redis_that_is_away_is_refused_only_where_it_was_waited_for():
    url = f"redis://:hunter2@127.0.0.1:{free_port()}"
    await check_redis(Settings(redis_url=url))
    assert "No Redis has answered" in await refusal(url)


async def test_tls_is_used_and_checked(tmp_path):
    identity, port = tls_identity("a secret for tests only"), free_port()
    for name in ("authority", "certificate", "key"):
        (tmp_path / name).write_bytes(getattr(identity, name))
    files = ("--tls-cert-file", tmp_path / "certificate", "--tls-key-file", tmp_path / "key")
    with Redis("--tls-port", port, *files, "--tls-auth-clients", "no"):
        url = f"rediss://127.0.0.1:{port}?ssl_check_hostname=false"
        async with store_at(f"{url}&ssl_ca_certs={tmp_path / 'authority'}") as store:
            await assert_works(store)
        async with store_at(url) as store:
            with pytest.raises(StoreUnreachable, match="CERTIFICATE_VERIFY_FAILED"):
                await store.members()
        assert "is not trusted" in await refusal(url)


async def test_sentinel_leads_to_the_master_and_to_its_successor(tmp_path):
    follow = ("--masterauth", "pw", "--dir", tmp_path, "--replicaof", "127.0.0.1")
    with (
        Redis("--repl-diskless-sync-delay", 0, password="pw") as master,
        Redis(*follow, master.port, password="pw") as replica,
    ):
        until(lambda: replica.client.info()["master_link_status"] == "up")
        port, config = free_port(), tmp_path / "sentinel.conf"
        config.write_text(
            f"port {port}\nbind 127.0.0.1\nrequirepass watch\nsentinel monitor main 127.0.0.1 {master.port} 1\n"
            "sentinel auth-pass main pw\nsentinel down-after-milliseconds main 500\n"
        )
        with Process(["redis-server", config, "--sentinel"]) as sentinel:
            sentinel.wait_for(r"\+slave")
            url = f"redis+sentinel://:pw@127.0.0.1:{port}/main/0?sentinel_password=watch"
            await check_redis(Settings(redis_url=url), wait=30)
            assert "No master found" in await refusal(url.replace("main", "other"))
            assert "unknown command" in await refusal(f"redis://:watch@127.0.0.1:{port}")
            async with store_at(url) as store:
                await assert_works(store)
                master.process.kill()
                sentinel.wait_for(r"\+switch-master", 120)
                async with asyncio.timeout(60):
                    while True:
                        with contextlib.suppress(StoreUnreachable):
                            await assert_works(store)
                            break
                assert replica.client.keys("cleave:*members")


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("localhost:6379", "is not a redis://"),
        ("redis://:hunter2@host:port", "is not a redis://"),
        ("redis+sentinel://:hunter2@host", "is not a redis://"),
        ("redis://:hunter2@host?timeuot=3", "option 'timeuot'"),
        ("redis://:hunter2@host?ssl_ca_certs=ca.pem", "option 'ssl_ca_certs'"),
        ("redis://host?decode_responses=true", "option 'decode_responses'"),
        ("redis://host?password=a&hunter2", "an option that"),
        ("redis://:hunter2@host?db=one", "'db' cannot be 'one'"),
        ("redis://:hunter2@host/cleave", "must be a number"),
        ("redis://:12/hunter2@host", "%2F"),
        ("redis://:12?hunter2@host", "%3F"),
    ],
)
def test_a_bad_url_is_refused_without_quoting_its_password(url, named):
    with pytest.raises(StartupError, match="--redis-url") as error:
        Store(Settings(redis_url=url))
    assert named in error.value.message
    assert "hunter2" not in error.value.message
