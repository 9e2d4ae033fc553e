"""Only those who know the cluster's secret can call a service."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from cleave.errors import StartupError
from cleave.rpc.channels import Channels
from cleave.rpc.secret import MEMBER_NAME, tls_identity
from cleave.rpc.server import listen
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Peer
from tests.cluster.launch import CLEAVE, Process, Redis

SECRET = "a secret for tests only"


@pytest.fixture(scope="module")
def service(smol):
    with Redis() as redis:
        command = [*CLEAVE, "postprocessor", "--model", smol, "--redis-url", redis.url]
        with Process(command, {"CLEAVE_CLUSTER_SECRET": SECRET + "\n"}) as process:
            yield Peer(id="service", address=process.wait_for(r"listening on (\S+)")[1])


async def answers(channel):
    async with channel:
        try:
            reply = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        except grpc.aio.AioRpcError:
            return False
    return reply.status == reply.SERVING


@pytest.mark.parametrize(("secret", "let_in"), [(SECRET, True), ("another secret entirely", False), (None, False)])
async def test_only_the_same_secret_gets_in(service, secret, let_in):
    assert await answers(Channels(Settings(cluster_secret=secret)).get(service)) == let_in


@pytest.mark.parametrize("stranger", [None, "another secret entirely"])
async def test_trusting_the_server_is_not_enough(service, stranger):
    own = (tls_identity(stranger).key, tls_identity(stranger).certificate) if stranger else ()
    credentials = grpc.ssl_channel_credentials(tls_identity(SECRET).authority, *own)
    options = [("grpc.ssl_target_name_override", MEMBER_NAME)]
    assert not await answers(grpc.aio.secure_channel(service.address, credentials, options))


async def test_a_service_leaves_loopback_only_with_a_secret():
    with pytest.raises(StartupError, match="needs --cluster-secret"):
        listen(grpc.aio.server(), Settings(bind_host="0.0.0.0", advertise_host="127.0.0.1"))
