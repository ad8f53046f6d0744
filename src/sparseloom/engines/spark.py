"""The `spark` engine: one barrier stage, whose tasks each run some of the processes."""

import secrets
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pyspark import inheritable_thread_target
from pyspark.sql import DataFrame, SparkSession

from sparseloom.engines.base import LaunchSpec
from sparseloom.engines.local import Subprocesses
from sparseloom.engines.process import CoordinatorClient
from sparseloom.errors import ShardError
from sparseloom.fs.files import Location
from sparseloom.fs.remote import RemotePath


class Stage:
    def __init__(self, session: Any, tickets: Sequence[LaunchSpec]) -> None:
        self._context, self._tag = session.sparkContext, f"sparseloom-{secrets.token_hex(8)}"
        self._outcome: str | None = None
        cpus = int(self._context.getConf().get("spark.task.cpus", "1"))
        # A barrier stage needs a slot for every task at once, so where slots are short, a task runs more processes.
        tasks = min(max(ticket.number for ticket in tickets) + 1, max(self._context.defaultParallelism // cpus, 1))
        encoded = [(each.number % tasks, replace(each, threads=each.threads or cpus).encode()) for each in tickets]
        groups = [[ticket for task, ticket in encoded if task == number] for number in range(tasks)]

        def run() -> None:
            self._context.addJobTag(self._tag)
            try:
                self._context.parallelize(groups, tasks).barrier().mapPartitions(_task).collect()
                self._outcome = "Spark's tasks ended"
            except Exception as error:
                lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
                self._outcome = f"Spark's stage failed ({lines[-1].strip()[:300] if lines else type(error).__name__})"

        self._thread = threading.Thread(target=inheritable_thread_target(session)(run), daemon=True)
        self._thread.start()

    def ended(self) -> str | None:
        return self._outcome

    def stop(self) -> None:
        self._thread.join(3)  # The processes have been told to stop, and their tasks then end without an error.
        if self._thread.is_alive():
            self._context.cancelJobsWithTag(self._tag)
            self._thread.join(10)


def _task(groups: Iterable[list[str]]) -> list[None]:
    """Spark reuses its Python processes, so ours are their children, which can be killed and keep nothing."""
    tickets = [LaunchSpec.decode(each) for group in groups for each in group]
    children, line = Subprocesses(tickets), CoordinatorClient(tickets[0])
    try:
        with suppress(ShardError):
            while not (how := children.ended()):
                if line.call("watch")["stop"]:
                    return []
                time.sleep(0.2)
            line.call("lost", how=how)
    finally:
        children.stop()
    return []


class Spark:
    tls = True

    def __init__(self) -> None:
        self._session = SparkSession.builder.getOrCreate()
        self.host: str = self._session.sparkContext.getConf().get("spark.driver.host")

    def start(self, tickets: Sequence[LaunchSpec]) -> Stage:
        return Stage(self._session, tickets)

    def write_frame(self, data: Any, folder: Location) -> bool:
        """The executors write it, so no row passes through the driver's memory."""
        if not isinstance(data, DataFrame):
            return False
        uri = str(folder).replace("s3://", "s3a://", 1) if isinstance(folder, RemotePath) else f"file://{folder}"
        data.write.option("parquet.block.row.count.limit", 4096).parquet(uri)
        return True
