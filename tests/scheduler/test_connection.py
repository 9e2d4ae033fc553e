"""Redis with a password, TLS or Sentinel."""

import asyncio
import contextlib

import pytest

from cleave.errors import StartupError
from cleave.rpc.secret import tls_identity
from cleave.scheduler.service import check_credentials, new_member
from cleave.scheduler.store import Store, StoreUnreachable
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


async def test_a_password_is_used_and_a_wrong_one_ends_the_start():
    with Redis(password="right") as redis:
        async with store_at(redis.url) as store:
            await assert_works(store)
        async with store_at(redis.url.replace("right", "wrong")) as store:
            with pytest.raises(StartupError, match="refused the credentials"):
                await check_credentials(store)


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
            async with store_at(f"redis+sentinel://:pw@127.0.0.1:{port}/main/0?sentinel_password=watch") as store:
                await assert_works(store)
                master.process.kill()
                sentinel.wait_for(r"\+switch-master", 120)
                async with asyncio.timeout(60):
                    while True:
                        with contextlib.suppress(StoreUnreachable):
                            await assert_works(store)
                            break
                assert replica.client.hlen("cleave:members") >= 1


@pytest.mark.parametrize("url", ["localhost:6379", "redis://:hunter2@host:port", "redis+sentinel://:hunter2@host"])
def test_a_bad_url_is_refused_without_quoting_it(url):
    with pytest.raises(StartupError, match="--redis-url") as error:
        Store(Settings(redis_url=url))
    assert "hunter2" not in error.value.message
