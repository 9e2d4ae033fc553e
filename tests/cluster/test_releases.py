"""Readiness beside a release of an earlier protocol. tests/images/test_upgrade.py has the real one."""

import contextlib
import time

from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import Redis, until
from tests.telemetry.rig import Gateway, Service

PASSWORD = "a/b#c%41?d@e:f"


def test_new_gateways_wait_for_their_services_and_those_for_the_old_gateways_to_go(tmp_path):
    model = tiny_checkpoint("bert", tmp_path)
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(Redis())
        redis.client.config_set("requirepass", PASSWORD)
        hour = int(time.time() + 3600) * 1000
        redis.client.zadd("cleave:alive", {"gateway-0a": hour, "decode-0b": hour, "gateway-dead": 1})  # as in 0.1.0
        flags = ("--redis-url", redis.url, "--redis-password", PASSWORD)
        gateway = stack.enter_context(Gateway(*flags))
        until(lambda: gateway.probe("/live") == 200 and gateway.http.get("/live").is_success)
        assert gateway.probe("/health") == 503

        inner = [stack.enter_context(Service(role, "--model", model, *flags)) for role in ("preprocessor", "prefill")]
        until(gateway.healthy, 600)
        gateway.wait_idle()  # so each has had a heartbeat since the others came
        assert gateway.probe("/health") == 503  # the old release has a role that this one lacks

        redis.client.zrem("cleave:alive", "decode-0b")
        until(lambda: gateway.probe("/health") == 200)
        assert [service.probe("/health") for service in inner] == [503, 503]

        redis.client.zrem("cleave:alive", "gateway-0a")
        until(lambda: [service.probe("/health") for service in inner] == [200, 200])
        assert not [service for service in (gateway, *inner) if PASSWORD in service.log]
