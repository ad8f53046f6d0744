"""Real servers and processes for the tests. All of them stay on loopback and are ended by their own handles."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from sparseloom.remote.address import Address
from sparseloom.remote.auth import ServerAccess
from sparseloom.remote.server import Server
from sparseloom.remote.shard import Shard
from support import COMMAND

QUICK_JAVA = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


def need(program):
    if not shutil.which(program):
        pytest.skip(f"{program} isn't installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    """Poll, and less often if that is costly: what is awaited needs the cores."""
    deadline = time.monotonic() + seconds
    while True:
        computed_before = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(np.clip(10 * (time.thread_time() - computed_before), 0.005, 0.1))


@contextmanager
def running(*arguments, **options):
    # Lightning starts MPI in this process, which sets variables past os.environ that would make mpirun exit.
    options.setdefault("env", os.environ)
    with subprocess.Popen(list(map(str, arguments)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Shards(ExitStack):
    def __init__(self, folder=None):
        """Processes are started in the `folder`, which makes it their root."""
        super().__init__()
        self._folder = folder

    def thread(self, answer=None, access=None):
        """A real server in this process. Returns its address."""
        server = Server(answer or Shard().answer, Address("127.0.0.1", 0), access or ServerAccess())
        self.callback(server.stop)
        return str(server.address)

    def threads(self, count):
        return [self.thread() for _ in range(count)]

    def process(self, *arguments, **options):
        options.setdefault("cwd", self._folder)
        process = self.enter_context(running(*COMMAND, "shard", *arguments, stdout=subprocess.PIPE, **options))
        first = process.stdout.readline()
        assert first.startswith("listening on ")
        process.address = first.split()[-1]
        return process


ISOLATED = ["unshare", "--net", "--mount", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@cache
def can_isolate():
    return bool(shutil.which("unshare")) and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0


def ray_environment(home):
    """Keeps Ray on loopback, and from starting workers that nothing will use."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Else Ray asks which cloud this is.
    return {
        "HOME": home,
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_USAGE_STATS_REPORT_URL": "off:",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
        "RAY_enable_worker_prestart": 0,
        "RAY_health_check_period_ms": 500,  # So that it soon sees that a node is gone.
        "RAY_worker_niceness": 0,  # Or other tests starve them.
        "RAY_prestart_worker_first_driver": 0,
    }


def spark_environment():
    """Keeps Spark on loopback, and Java from optimizing code that will run for a few seconds."""
    need("java")
    settings = ["driver.host=127.0.0.1", "driver.bindAddress=127.0.0.1", "ui.enabled=false"]
    options = " ".join(f"--conf spark.{each}" for each in settings)
    return {
        "PYSPARK_SUBMIT_ARGS": f"--master local[2] {options} pyspark-shell",
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "localhost",
        "JAVA_TOOL_OPTIONS": QUICK_JAVA,
    }


def run_script(name, *arguments, isolated=True, **environment):
    """Run a script from tests/scripts, in a network namespace that holds only loopback where one can be made."""
    tests = Path(__file__).parents[1]
    command = [*(ISOLATED if isolated and can_isolate() else ()), sys.executable, tests / "scripts" / name, *arguments]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(tests)]))
    environment = {**os.environ, "PYTHONPATH": path, **{key: str(value) for key, value in environment.items()}}
    result = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result
