"""Who gets the memory for bodies, and how much the gateway then takes."""

import asyncio
import random
from functools import partial

import pytest

from cleave.errors import InvalidRequest, Overloaded
from cleave.gateway.budget import Reservation, Room
from cleave.gateway.http.decoding import decode_json
from tests.gateway import heavy


async def test_uploads_in_any_order_all_finish_within_the_room():
    room, chance, reservations = Room(10_000, 3, patience=30), random.Random(0), []

    async def upload(size):
        with Reservation(room, chance.choice("abc"), size) as reservation:
            reservations.append(reservation)
            while reservation.held < reservation.most:
                await reservation.grow(reservation.held + chance.randint(1, 300))
                assert sum(each.held for each in reservations) <= 10_000
                await asyncio.sleep(0)

    await asyncio.gather(*(upload(chance.choice([20, 900, 4000, 99_000])) for _ in range(60)))
    assert Reservation(room, "a", 7500).take(7500)


@pytest.mark.parametrize("size", [100, 1000, 3000])
def test_one_caller_leaves_room_for_another_and_for_its_own_small_bodies(size):
    room = Room(10_000, 2, patience=0)
    while Reservation(room, "greedy", size).take(size):
        pass
    assert Reservation(room, "other", 3000).take(3000)
    assert Reservation(room, "greedy", 10).take(10)


async def test_a_caller_with_nothing_is_not_overtaken_and_does_not_wait_for_ever():
    room = Room(10_000, 2, patience=30)
    with Reservation(room, "greedy", 2000) as first:
        assert first.take(2000)
        waiting = asyncio.create_task(Reservation(room, "other", 7000).grow(7000))
        await asyncio.sleep(0)
        assert not waiting.done() and not Reservation(room, "greedy", 500).take(500)
    await waiting
    room.patience = 0
    with pytest.raises(Overloaded, match="--max-body-memory-bytes"):
        await Reservation(room, "greedy", 7000).grow(7000)


def test_one_callers_small_bodies_leave_room_for_another():
    room = Room(10_000, 2, patience=0)
    while Reservation(room, "greedy", 30).take(30):
        pass
    assert Reservation(room, "other", 3000).take(3000)


def test_strings_and_keys_are_limited_and_colons_in_text_are_not():
    assert decode_json(b'{"a": "\\\\\\"%s"}' % (b":" * 600_000))
    with pytest.raises(InvalidRequest, match="500000 JSON keys"):
        decode_json(b"{%s}" % b",".join([b'"a" : 0'] * 500_001))
    with pytest.raises(InvalidRequest, match="1000000 JSON strings"):
        decode_json(b"[%s0]" % (b'"",' * 1_000_001))


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("shape", "how"),
    [*((shape, {}) for shape in heavy.BODIES), ("text", {"chunked": True}), ("strings", {"leave": True})],
    ids=str,
)
def test_24_bodies_of_30_mb_wait_their_turn_within_500_mib(cluster, shape, how):
    send = partial(heavy.post, cluster.url, *heavy.BODIES[shape](), **how)
    grown, statuses = heavy.growth(cluster.members("gateway")[0]["pid"], send)
    print(f"{shape} {how}: {grown} MiB, {statuses}")
    assert grown < 500 and set(statuses) <= {200, 400, None}


@pytest.mark.chaos
@pytest.mark.parametrize("shape", heavy.MESSAGES)
def test_24_grpc_messages_of_30_mb_stay_within_500_mib(cluster, shape):
    send = partial(heavy.embed, cluster.grpc_address, heavy.MESSAGES[shape]())
    grown, codes = heavy.growth(cluster.members("gateway")[0]["pid"], send)
    print(f"gRPC {shape}: {grown} MiB, {codes}")
    assert grown < 500 and {"INVALID_ARGUMENT"} <= set(codes) <= {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}
