"""Which adapter a name stands for."""

from cleave.cluster.adapters import AdapterNames
from cleave.v1.cluster_pb2 import Adapter, Member


def test_a_name_that_is_unloaded_while_its_base_is_away_does_not_come_back_with_it():
    names, models = AdapterNames(), {"base": Member(adapters={"sql": Adapter(digest=b"given")})}
    names.merge([names.change("sql", "base", Adapter(digest=b"newer"), models)])
    assert names.find("sql", models).adapter.digest == b"newer"
    names.merge([names.change("sql", "", None, {})])
    assert names.find("sql", models) is None
