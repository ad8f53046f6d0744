"""The `ray` engine: one actor a process."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

import pyarrow.parquet as pq
import ray

from sparseloom.data.sampler import BLOCK_ROWS
from sparseloom.engines.base import LaunchSpec
from sparseloom.engines.process import run
from sparseloom.errors import InputError
from sparseloom.fs.files import Location, create


class Node:
    def run(self, ticket: str) -> None:
        run(LaunchSpec.decode(ticket))


class Actors:
    def __init__(self, tickets: Sequence[LaunchSpec]) -> None:
        workers = sum(ticket.role == "worker" for ticket in tickets)
        # With more workers than CPUs they share. One that waited for a CPU would hold up all the others for good.
        cpus = ray.cluster_resources().get("CPU", 1) / workers
        gpus = _share_of_a_gpu(workers) if tickets[0].gpu else 0
        self._actors, self._running = [], {}
        for ticket in tickets:
            wanted = {"num_cpus": min(ticket.threads or 1, int(cpus) or 0.01), "num_gpus": gpus}
            wanted = wanted if ticket.role == "worker" else {"num_cpus": 0}
            actor = ray.remote(Node).options(**wanted, scheduling_strategy="SPREAD").remote()
            self._actors.append(actor)
            self._running[actor.run.remote(replace(ticket, threads=ticket.threads or 1).encode())] = ticket.name

    def ended(self) -> str | None:
        for done in ray.wait(list(self._running), timeout=0)[0]:
            try:
                ray.get(done)
            except ray.exceptions.RayError as error:
                return f"{self._running[done]} died ({str(error).strip().splitlines()[-1]})"
            return f"{self._running[done]} ended"
        return None

    def stop(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        with suppress(ray.exceptions.RayError):
            ray.wait(list(self._running), num_returns=len(self._running), timeout=10)


def _share_of_a_gpu(workers: int) -> float:
    if not (gpus := int(ray.cluster_resources().get("GPU", 0))):
        raise InputError("--device cuda needs a GPU, and this Ray cluster has none. Use --device cpu.")
    return 10_000 // -(-workers // gpus) / 10_000  # Ray counts in ten-thousandths.


class Ray:
    tls = True

    def __init__(self) -> None:
        """Uses the program's Ray if it has started one, else RAY_ADDRESS or a running cluster, else a new local one."""
        if not ray.is_initialized():
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            ray.init(include_dashboard=False, logging_level="error")
        self.host: str = ray.util.get_node_ip_address()

    def start(self, tickets: Sequence[LaunchSpec]) -> Actors:
        return Actors(tickets)

    def write_frame(self, data: Any, folder: Location) -> bool:
        if not type(data).__module__.startswith("ray.data"):
            return False
        ordered = data.map_batches(_unchanged, batch_format="pyarrow", batch_size=None)  # Its settings are its own.
        ordered.context.execution_options.preserve_order = True
        folder.mkdir(parents=True)
        tables = ordered.iter_batches(batch_size=4 * BLOCK_ROWS, batch_format="pyarrow")
        by_schema = groupby(tables, lambda table: table.schema)  # Ray's blocks may differ.
        for number, (schema, alike) in enumerate(by_schema):
            with create(folder / f"part-{number:09d}.parquet") as file, pq.ParquetWriter(file, schema) as writer:
                for table in alike:
                    writer.write_table(table.combine_chunks())
        return True


def _unchanged(table: Any) -> Any:
    return table
