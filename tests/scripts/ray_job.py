"""The job from a Ray Dataset, on two nodes. One of them is removed on the way."""

import sys
from pathlib import Path

import ray
from ray.cluster_utils import Cluster
from support.jobs import JOB, after_a_checkpoint, as_table

import sparseloom as sl

data, out = map(Path, sys.argv[1:])
node = {"num_cpus": 2, "node_ip_address": "127.0.0.1", "object_store_memory": 200 << 20}
cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
try:
    second = cluster.add_node(**node)
    ray.init(address=cluster.address, _node_ip_address="127.0.0.1", logging_level="error")
    table = as_table(data)
    dataset = ray.data.from_arrow([table[start : start + 5000] for start in range(0, len(table), 5000)])

    def alive():
        return [
            each
            for each in ray._private.state.actors().values()
            if each["ActorClassName"] == "Node" and each["State"] == "ALIVE"
        ]

    hosts = set()
    with after_a_checkpoint(
        out, lambda: (hosts.update(each["Address"]["NodeID"] for each in alive()), cluster.remove_node(second, False))
    ):
        sl.train(dataset, out=out, engine="ray", workers=2, shards=2, checkpoint_steps=4, **JOB)
    assert len(hosts) == 2
    assert not alive()
finally:
    ray.shutdown()
    cluster.shutdown()
