"""What the controller makes of pods and heartbeats."""

import pytest

from cleave.controller.demand import DecodeLoad
from cleave.controller.settings import FleetSpec
from cleave.controller.survey import Pod, Survey, Workload
from cleave.v1.cluster_pb2 import Load, Member, Peer


def pod(number, **fields):
    return Pod(f"pod-{number}", f"10.0.0.{number}", **{"ready": True} | fields)


def worker(number, role="decode", draining=False, model="", **load):
    peer = Peer(address=f"10.0.0.{number}:8100")
    load = Load(blocks_total=100, **load)
    return Member(peer=peer, role=role, slots=8, draining=draining, deployment=model, load=load)


def gateway(**load):
    return Member(role="gateway", load=Load(**load))


def survey(pods, members, role="decode", model=""):
    return Survey(FleetSpec(deployment="d", role=role, model=model), Workload(len(pods), pods), members)


def test_load_counts_waiting_requests_and_leaves_out_draining_workers():
    members = [
        worker(1, requests=6, blocks_held=80, itl_seconds=0.5),
        worker(2, requests=2, blocks_held=20, itl_seconds=0.25),
        worker(3, draining=True, requests=5, blocks_held=100, itl_seconds=9),
        worker(4, "prefill", requests=1),
        gateway(requests=20),
    ]
    fleet = survey([pod(1), pod(2), pod(3, leaving=True)], members).fleet()
    assert fleet.load == DecodeLoad(workers=2, streams=14, slots=16, kv_use=0.5, itl_seconds=0.4375)
    assert fleet.leaving == 1


def test_another_models_requests_and_latency_do_not_count():
    loads = {"a": Load(requests=10, ttft_seconds=1), "b": Load(requests=500, ttft_seconds=60)}
    members = [
        worker(1, model="a", requests=4),
        worker(2, "prefill", model="a", requests=3),
        worker(3, "prefill", model="b", requests=100),
        Member(role="gateway", load=Load(requests=510, ttft_seconds=60), deployment_loads=loads),
        Member(role="gateway", load=Load(requests=500), deployment_loads={"b": loads["b"]}),
    ]
    assert survey([pod(1)], members, model="a").fleet().load.streams == 7
    assert survey([pod(2)], members, "prefill", "a").fleet().load.ttft_seconds == 1


@pytest.mark.parametrize(
    ("pods", "members", "why"),
    [
        ([pod(1)], None, "Redis is unreachable"),
        ([pod(1), pod(2)], [worker(1), gateway()], "only 1 of 2"),
        ([pod(1)], [worker(1)], "no gateway"),
        ([pod(1, ready=False)], [gateway()], "no pod is ready"),
    ],
)
def test_missing_reports_are_stale_and_not_idle(pods, members, why):
    assert why in survey(pods, members).staleness()
    assert survey(pods, members).fleet().load is None


def test_a_few_silent_pods_are_counted_and_leave_the_load_known():
    fleet = survey([*map(pod, range(5)), pod(5, ready=False)], [*map(worker, range(4)), gateway()]).fleet()
    assert (fleet.silent, fleet.load.workers) == (1, 4)


def test_a_pod_that_is_loading_does_not_make_the_data_stale():
    assert survey([pod(1), pod(2, ready=False)], [worker(1), gateway()]).fleet().load.workers == 1


def test_members_are_matched_to_ipv6_pods():
    member = Member(role="decode", peer=Peer(address="[fd00::5]:8100"))
    assert not survey([Pod("a", "fd00::5", ready=True)], [member, gateway()]).staleness()


def test_two_templates_mean_a_rollout():
    assert survey([pod(1, version="a"), pod(2, version="b")], []).fleet().rolling
    assert not survey([pod(1, version="a", leaving=True), pod(2, version="b")], []).fleet().rolling


def test_the_idlest_pods_get_the_lowest_costs_and_old_marks_are_cleared():
    pods = [pod(1, cost=-1), pod(2), pod(3), pod(4, ready=False), pod(5)]
    members = [worker(1, requests=5), worker(2, blocks_cached=90), worker(3), worker(5, requests=1)]
    assert survey(pods, members).costs(2) == {"pod-4": -3, "pod-3": -2, "pod-2": -1, "pod-1": 0}
