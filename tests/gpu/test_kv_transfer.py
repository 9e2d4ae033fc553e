"""KV leaves and enters a GPU's pool whole and in order: by CUDA IPC where there is a GPU, and always as frames."""

import contextlib
import gc

import numpy as np
import pytest

from cleave.errors import StartupError
from cleave.kv import gpu
from cleave.kv.allocation import allocate_memory
from cleave.kv.manager import PinnedBlocks
from cleave.kv.memory import OutOfReach
from cleave.kv.sources.base import MissingKV
from cleave.kv.transports import cuda_ipc
from cleave.ops.base import KVLayout
from cleave.v1.prefill_pb2 import SharedPool
from tests.checkpoints import tiny_checkpoint
from tests.engine.jobs import make_job, make_start, tokens
from tests.kv.pools import HEADS, SPLITS, heads_in, layout_of, pull, random_blocks
from tests.workers import Apart, Hosted, eventually, link_to

FLAGS = {"device": "gpu", "max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 32}
SMALL = FLAGS | {"kv_cache_memory_bytes": 1 << 20, "local_prefill_tokens": 0, "enable_prefix_caching": False}
LARGE_POOL = 1 << 30


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def real_gpu(device):
    if device.architecture == "interpreter":
        pytest.skip("The interpreter has neither streams nor IPC.")


@pytest.fixture
def group(device, monkeypatch):
    """Makes a group's pools in this process, which CUDA would not let open its own handles."""
    shared = []
    monkeypatch.setattr(device, "share", lambda buffer: shared.append(buffer) or b"%d" % (len(shared) - 1))
    monkeypatch.setattr(device, "open", lambda handle: contextlib.nullcontext(shared[int(handle)]))

    def make(size, whole):
        ranks = []
        for first, heads in SPLITS[size]:
            ranks.append(allocate_memory(layout_of(heads), len(whole), device, first_head=first, shared=True))
            device.main.copy(ranks[-1].own, device.upload(heads_in(whole, first, heads)))
        for rank in ranks[1:]:
            ranks[0].join(rank.place)
        ranks[0].mark().wait()
        return ranks

    return make


def assert_holds(device, ranks, whole):
    for rank, heads in zip(ranks, SPLITS[len(ranks)], strict=True):
        assert (device.download(rank.own, np.uint8) == heads_in(whole, *heads).ravel()).all()


@pytest.mark.parametrize("frames", [False, True])
@pytest.mark.parametrize(("prefill", "decode"), [(1, 1), (2, 1), (1, 2), (4, 2), (8, 2), (2, 8)])
def test_every_rank_gets_its_own_heads(device, group, monkeypatch, prefill, decode, frames):
    monkeypatch.setattr(cuda_ipc, "_MOVES", 2)  # so that three blocks take several turns
    monkeypatch.setattr(gpu, "_STAGING_BYTES", 2 * layout_of(HEADS).block_bytes if decode == 2 else 64)
    theirs, mine = random_blocks(6, 1), random_blocks(5, 2)
    senders, receivers = group(prefill, theirs), group(decode, mine)
    if frames:
        assert (senders[0].read([5, 0, 3]) == theirs[[5, 0, 3]]).all()
        receivers[0].write([4, 1, 2], [bytes(block) for block in theirs[[5, 0, 3]]])
    else:
        pull(cuda_ipc.CudaIpc(receivers[0]), senders[0].place, [5, 0, 3], [4, 1, 2])
    mine[[4, 1, 2]] = theirs[[5, 0, 3]]
    assert_holds(device, receivers, mine)


def test_a_block_is_copied_in_every_rank(device, group):
    ranks = group(8, whole := random_blocks(3))
    ranks[0].copy_block(2, 0)
    assert_holds(device, ranks, whole[[2, 1, 2]])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"token": bytes(16)}, "other memory"),
        ({"blocks": 7}, "other memory"),
        ({"boot_id": "elsewhere"}, "another host"),
        ({"ipc_handle": b""}, "not shared"),
    ],
)
def test_only_the_pool_that_a_lease_names_is_opened(group, fields, cause):
    (memory,) = group(1, random_blocks(2))
    place = SharedPool.FromString(memory.place.SerializeToString())
    place.ClearField(*fields)
    place.MergeFrom(SharedPool(**fields))
    with pytest.raises(OutOfReach, match=cause), cuda_ipc.CudaIpc(memory).open(place):
        pass


def test_blocks_beyond_the_reach_of_32_bits_are_found(real_gpu, device, group):
    layout = KVLayout.uniform(32, 8, 128, 16)
    memory = allocate_memory(layout, 4200, device, shared=True)
    whole = np.random.default_rng(0).integers(0, 256, (2, layout.block_bytes), np.uint8)
    memory.write([4199, 3], whole)
    pull(cuda_ipc.CudaIpc(memory), memory.place, [4199, 3], [0, 4198])
    assert (memory.read([0, 4198]) == whole).all()


def test_a_pool_that_the_gpu_cannot_hold_ends_start_up(real_gpu, device):
    with pytest.raises(StartupError, match="Lower --gpu-memory-utilization"):
        allocate_memory(KVLayout.uniform(32, 8, 128, 16), 1 << 20, device, shared=False)


async def pulls_directly(decode):
    (route,) = decode.receiver._routes.values()
    transport, _ = await route.opened
    return transport.name == "CUDA IPC"


async def test_either_transport_gives_the_bits_of_one_process(device, model):
    job, real = make_job(tokens(50), 3), device.architecture != "interpreter"
    with Apart(model, **SMALL) as prefill:
        expected = None
        for transport in ("auto", "frames") if real else ("auto",):
            async with (
                Hosted("decode", model, **SMALL, kv_transport=transport) as decode,
                link_to(decode.member) as link,
            ):
                expected = expected or await link.generate(make_start(job, indices=(0, 1)))
                decode.engine.memory.write(range(8), np.zeros((8, decode.engine.memory.block_bytes), np.uint8))
                assert await link.generate(make_start(job, indices=(0, 1), prefill=await prefill.peer())) == expected
                assert len(expected[1].token_ids) == 3 and decode.load.blocks_received == 4
                assert await pulls_directly(decode) == (real and transport == "auto")


@pytest.mark.parametrize("transport", ["auto", "frames"])
async def test_a_fetch_lands_after_the_queued_writes_of_its_blocks_last_owner(real_gpu, device, model, transport):
    with Apart(model, **SMALL) as prefill:
        async with Hosted("decode", model, **SMALL, kv_transport=transport) as decode:
            memory, (*_, source), peer = decode.engine.memory, decode.service.fetcher.sources, await prefill.peer()
            job = make_job(tokens(33), model_key=decode.member.model_key)
            missing = MissingKV(job, list(job.token_ids), [], 0, range(0), prefill=peer)
            await source.fetch(missing, PinnedBlocks(None, [0, 1], 0, memory.mark()))
            ballast = device.allocate(2 << 30)
            for _ in range(400):  # about a third of a second on the fastest GPUs
                memory.device.main.copy(ballast.part(0, 1 << 30), ballast.part(1 << 30))
            memory.copy_block(0, 3)
            assert not memory.mark().done()
            await source.fetch(missing, PinnedBlocks(None, [2, 3], 0, memory.mark()))
            memory.mark().wait()
            assert (memory.read([2, 3]) == memory.read([0, 1])).all()
            assert (memory.read([0]) != memory.read([1])).any()


async def test_a_killed_senders_memory_comes_back(real_gpu, device, model):
    async with Hosted("decode", model, **SMALL) as decode, link_to(decode.member) as link:
        job = make_job(tokens(50), 3)
        expected = await link.generate(make_start(job))
        gc.collect()
        for _ in range(2):  # the second is the first one's replacement
            free, _ = device.memory()
            with Apart(model, **FLAGS, kv_cache_memory_bytes=LARGE_POOL) as prefill:
                peer = await prefill.peer()
                assert await link.generate(make_start(job, prefill=peer)) == expected
                assert await pulls_directly(decode) and device.memory()[0] < free - LARGE_POOL
                prefill.process.kill()
                await eventually(lambda free=free: device.memory()[0] > free - LARGE_POOL // 2, timeout=10)
                (lost,) = await link.generate(make_start(job, prefill=peer))
                assert lost.failure.member == peer.id and lost.failure.kind in ("peer_lost", "peer_unavailable")
