"""Links, and KV transfers that are cut short at a chosen step."""

import asyncio
import threading

import pytest

from cleave.kv import sender
from cleave.kv.transports.frames import Frames
from cleave.kv.transports.shared_memory import SharedMemory
from cleave.v1.job_pb2 import Media
from tests.engine.jobs import make_job, make_start, tokens
from tests.workers import Hosted, eventually, link_to


@pytest.fixture
async def prefill(model):
    async with Hosted("prefill", model, max_num_batched_tokens=32) as hosted:
        yield hosted


@pytest.fixture
async def decode(model, request):
    async with Hosted("decode", model, **getattr(request, "param", {})) as hosted:
        yield hosted


@pytest.fixture
async def link(decode):
    async with link_to(decode.member) as opened:
        yield opened


frames = pytest.mark.parametrize("decode", [{"kv_transport": "frames"}], indirect=True)


def sent_by(prefill, monkeypatch):
    """Fills with each ZMQ message: its route, a handle, and any frames."""
    socket, messages = prefill.service._sender.socket, []
    send = socket.send_multipart
    monkeypatch.setitem(
        vars(socket),
        "send_multipart",
        lambda parts, *flags, **how: messages.append(parts) or send(parts, *flags, **how),
    )
    return messages


@pytest.mark.parametrize(("decode", "framed"), [({}, False), ({"kv_transport": "frames"}, True)], indirect=["decode"])
async def test_handles_go_out_chunk_by_chunk_and_count_only_at_the_end(prefill, decode, link, monkeypatch, framed):
    messages = sent_by(prefill, monkeypatch)
    prefill.allow(1)
    await link.start(make_start(make_job(tokens(70)), prefill=prefill.peer))
    await eventually(lambda: decode.engine.memory.own[:5].any(1).sum() == 2)
    assert (prefill.load.requests, prefill.load.blocks_held, prefill.load.queued_tokens) == (1, 5, 38)
    assert (decode.load.requests, decode.load.blocks_held, decode.load.blocks_received) == (1, 5, 0)
    prefill.allow()
    await link.read_until(lambda: link.results[0].ended)
    assert [len(message) - 2 for message in messages] == ([1, 1, 1] if framed else [0, 0, 0])
    assert prefill.load.blocks_sent == decode.load.blocks_received == 5


@pytest.mark.parametrize("leave", ["cancel", "hang up"])
@pytest.mark.parametrize("phase", ["queued", "queued at prefill", "in transfer", "decoding"])
async def test_leaving_at_any_phase_returns_all_blocks_on_both_sides(prefill, decode, link, phase, leave):
    decode.allow({"queued": 0, "decoding": 4}.get(phase, 1))
    prefill.allow({"in transfer": 1, "decoding": 99}.get(phase, 0))
    await link.start(make_start(make_job(tokens(100), 1000), indices=(0, 1), prefill=prefill.peer))
    if phase == "decoding":
        await link.read_until(lambda: link.results[0].token_ids)
    await eventually(lambda: decode.load.requests == 2)
    await eventually(lambda: phase != "queued at prefill" or prefill.load.requests)
    await eventually(lambda: phase != "in transfer" or decode.engine.memory.own[:7].any())
    if leave == "cancel":
        await link.cancel(0, 1)
    else:
        link.call.cancel()
    await decode.idle()
    await prefill.idle()
    assert decode.load.blocks_cached == (6 if phase == "decoding" else 0)
    assert decode.load.queued_tokens == prefill.load.queued_tokens == 0


@frames
async def test_a_corrupted_frame_fails_the_stream_and_is_not_cached(prefill, decode, link, undisturbed, monkeypatch):
    def corrupting(transfer, transport, handle, enclose=sender.Transfer._enclose):
        frame = enclose(transfer, transport, handle)
        frame[0] ^= bool(handle.first_block)
        return frame

    start = make_start(make_job(tokens(70)), prefill=prefill.peer)
    with monkeypatch.context() as patch:
        patch.setattr(sender.Transfer, "_enclose", corrupting)
        (result,) = await link.generate(start)
    assert (result.failure.kind, result.failure.member) == ("peer_lost", prefill.peer.id)
    assert "has been changed" in result.failure.message and decode.load.blocks_cached == 0
    await prefill.idle()
    assert await link.generate(start) == undisturbed(start)


async def test_transfers_share_a_connection_until_one_is_cut_short(prefill, decode, link, undisturbed, monkeypatch):
    routes, hear = [], sender.Transfer.hear
    monkeypatch.setattr(sender.Transfer, "hear", lambda *given: routes.append(given[1]) or hear(*given))
    starts = [make_start(make_job(tokens(70, seed)), seed, prefill=prefill.peer) for seed in range(4)]
    await link.generate(starts[0])
    await link.generate(starts[1])
    prefill.allow(1)
    heard = len(routes)
    await link.start(starts[2])
    await eventually(lambda: len(routes) == heard + 2)
    assert len(set(routes)) == 1
    await link.cancel(2)
    await decode.idle()
    prefill.allow()
    assert await link.generate(starts[3]) == undisturbed(starts[3]) and len(set(routes)) == 2


@frames
@pytest.mark.parametrize("lanes", [1, 8])
async def test_frames_take_turns_on_the_lanes_that_the_lease_allows(prefill, link, undisturbed, monkeypatch, lanes):
    messages = sent_by(prefill, monkeypatch)
    monkeypatch.setattr(sender, "LANES", lanes)
    monkeypatch.setattr(Frames, "handle_bytes", 1)
    monkeypatch.setattr(Frames, "lane_bytes", 1)
    starts = [make_start(make_job(tokens(200, seed)), seed, prefill=prefill.peer) for seed in range(4)]
    assert await link.generate(starts[0]) == undisturbed(starts[0])
    routes = [route for route, *_ in messages]
    assert len(routes) == 13 and len(set(routes)) == lanes and routes[lanes:] == routes[:-lanes]
    assert await link.generate(*starts[1:]) == undisturbed(*starts[1:])
    assert len({route for route, *_ in messages}) <= lanes + 2


@pytest.mark.parametrize("end", ["cancel", "lose the sender"])
async def test_blocks_stay_held_while_a_copy_runs_into_them(prefill, decode, link, undisturbed, monkeypatch, end):
    began, let_go, pull = threading.Event(), threading.Event(), SharedMemory._pull
    monkeypatch.setattr(SharedMemory, "_pull", lambda *given: (began.set(), let_go.wait(), pull(*given)))
    if end == "lose the sender":
        monkeypatch.setattr(sender, "_STALL_SECONDS", 1.0)
    try:
        await link.start(make_start(make_job(tokens(70)), prefill=prefill.peer))
        await eventually(began.is_set)
        await (link.cancel(0) if end == "cancel" else prefill.idle())
        other = make_start(make_job(tokens(10)), 1)
        assert await link.generate(other) == undisturbed(other)
        assert decode.load.blocks_held == 5
    finally:
        let_go.set()
    await decode.idle()
    await prefill.idle()


async def test_a_pool_on_another_host_comes_as_frames(prefill, link, undisturbed):
    prefill.engine.memory.place.descriptor = 0  # the pid's descriptor is something else here
    start = make_start(make_job(tokens(70)), prefill=prefill.peer)
    assert await link.generate(start) == undisturbed(start)


async def test_a_transfer_that_cannot_connect_fails_by_name(prefill, decode, link, monkeypatch):
    monkeypatch.setattr(sender, "_STALL_SECONDS", 0.2)
    prefill.service._sender.socket.unbind(prefill.service._sender.socket.last_endpoint)
    (result,) = await link.generate(make_start(make_job(tokens(70)), prefill=prefill.peer))
    assert result.failure.member == prefill.peer.id and "nothing came to port" in result.failure.message
    await decode.idle()
    await prefill.idle()


@pytest.mark.parametrize("decode", [{"block_size": 32}, {"ops": "reference"}, {"quantization": "wint8"}], indirect=True)
async def test_another_fingerprint_is_refused(prefill, decode, link):
    (result,) = await link.generate(make_start(make_job(tokens(70)), prefill=prefill.peer))
    assert (result.failure.kind, result.failure.member) == ("peer_unavailable", prefill.peer.id)
    assert decode.engine.fingerprint in result.failure.message and prefill.load.blocks_cached == 0


async def test_draining_workers_finish_their_streams_and_refuse_new_ones(prefill, decode, link, undisturbed):
    prefill.allow(0)
    await link.start(old := make_start(make_job(tokens(70)), 9, prefill=prefill.peer))
    await eventually(lambda: prefill.load.requests)
    for worker in (prefill, decode):
        worker.member.draining = True
        (result,) = await link.generate(make_start(make_job(tokens(30)), prefill=prefill.peer))
        assert (result.failure.kind, result.failure.member) == ("peer_unavailable", worker.peer.id)
    prefill.allow()
    await link.read_until(lambda: link.results[9].ended)
    assert [link.results[9]] == undisturbed(old)


@pytest.mark.parametrize("fields", [{"model_key": "another"}, {"media": [Media(digest=b"x", rows=[1])]}])
async def test_a_job_that_cannot_run_here_is_handed_back(link, fields):
    (result,) = await link.generate(make_start(make_job(tokens(30), **fields)))
    assert result.failure.kind == "peer_unavailable"


async def test_a_step_is_one_message_for_all_of_a_links_streams(link):
    await link.generate(*(make_start(make_job(tokens(1, stream), 5), stream) for stream in range(8)))
    assert [len(step.outputs) for step in link.steps] == [8] * 5


async def test_links_may_share_stream_ids_and_end_alone(decode, link, undisturbed):
    decode.allow(0)
    async with link_to(decode.member) as other:
        await other.start(make_start(make_job(tokens(20)), indices=(0, 1)))
        await link.start(start := make_start(make_job(tokens(30))))
        await eventually(lambda: decode.load.requests == 3)
        await other.cancel(0)
        await eventually(lambda: decode.load.requests == 2)
    await eventually(lambda: decode.load.requests == 1)
    decode.allow()
    await link.read_until(lambda: link.results[0].ended)
    assert [link.results[0]] == undisturbed(start)


async def test_a_link_that_is_not_read_holds_up_no_other(decode, link, undisturbed):
    async with link_to(decode.member) as unread:
        job = make_job(tokens(1000), 2, prompt_logprobs=500)  # 16 MB: more than gRPC and the kernel will buffer
        for stream in range(4):
            await unread.start(make_start(job, stream))
        await eventually(lambda: decode.load.blocks_cached and not decode.load.blocks_held)
        start = make_start(make_job(tokens(30)))
        assert await asyncio.wait_for(link.generate(start), 60) == undisturbed(start)
        await unread.read_until(lambda: unread.results[3].ended)
    assert len(unread.results[3].prompt_scores) == 999
