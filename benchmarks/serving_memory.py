"""The most memory that `serve` takes, and the longest that /health waits, under its costliest requests.

Each case has a fresh server on loopback, with the default limits and a small DeepFM.
"""

import argparse
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pyarrow as pa

import sparseloom as sl

MIB = 1 << 20


def train(out):
    rng = np.random.default_rng(0)
    items = rng.integers(50, size=2000)
    tags = ["|".join(map(str, rng.integers(50, size=3))) for _ in items]
    table = pa.table({"click": (rng.random(2000) < items / 50).astype(int), "item": items, "tags": tags})
    sl.train(table, categorical="item", multi="tags", model="deepfm", out=out, quiet=True, no_report=True)


def request(instances, **context):
    content = {"context": {"item": 1, "tags": None, **context}, "instances": instances}
    return json.dumps(content, separators=(",", ":")).encode()


def joined(ids):
    return "|".join(map(str, ids))


def posting(body, clients=1):
    def post(port):
        with closing(HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
            connection.request("POST", "/v1/predict", body)
            return connection.getresponse().status

    return post, clients


def stalling(sent):
    def stall(port):
        with socket.create_connection(("127.0.0.1", port), timeout=300) as connection, suppress(ConnectionError):
            connection.sendall(sent)
            while connection.recv(4096):
                pass
        return "dropped"

    return stall, 300


def cases():
    head = b"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % (16 * MIB)
    distinct = request([{"tags": joined(range(start, start + 197))} for start in range(0, 1_970_000, 197)])
    return {
        "One instance": posting(request([{}])),
        "6,600 ids in the context, 10,000 instances": posting(request([{}] * 10_000, tags=joined([7] * 6600))),
        "197 ids in the context, 10,000 instances": posting(request([{}] * 10_000, tags=joined(range(197)))),
        "A long id in the context, 10,000 instances": posting(request([{}] * 10_000, item="é" + "x" * 6300)),
        "2 million distinct ids": posting(distinct),
        "The same from 16 clients at once": posting(distinct, clients=16),
        "The same ids in 500 instances": posting(
            request([{"tags": joined(ids)} for ids in np.arange(1_970_000).reshape(500, -1)])
        ),
        "16 MiB of `[[],...]`": posting(request([[]] * (16 * MIB // 3 - 100))),
        "16 MiB of separators": posting(request([{"tags": "|" * 1600}] * 10_000)),
        "A million unknown columns": posting(request([dict.fromkeys(map(str, range(999_000)), 10)])),
        "2 million nested lists": posting(request([{"unknown": json.loads("[" * 199 + "]" * 199)}] * 9800)),
        "300 connections stalled in the header": stalling(head[:20]),
        "300 connections stalled after 2 MiB": stalling(head + b" " * (2 * MIB)),
    }


@contextmanager
def serving(run):
    command = [sys.executable, "-m", "sparseloom", "serve", run, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process.pid, int(process.stdout.readline().rpartition(":")[2])
        finally:
            process.terminate()


def health_seconds(port):
    started = time.perf_counter()
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/health")
        assert connection.getresponse().status == 200
    return time.perf_counter() - started


def peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def measure(run, client, count):
    with serving(run) as (pid, port), ThreadPoolExecutor(count) as pool:
        started = time.perf_counter()
        clients = [pool.submit(client, port) for _ in range(count)]
        longest = health_seconds(port)
        while not all(each.done() for each in clients):
            longest = max(longest, health_seconds(port))
            time.sleep(0.02)
        seconds = time.perf_counter() - started
        outcomes = ", ".join(map(str, Counter(each.result() for each in clients)))
        return f"{outcomes} | {seconds:.1f} | {peak_megabytes(pid):,.0f} | {longest:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="A pattern for the cases' names.")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as run:
        train(run)
        print("| Request | Outcome | Seconds | Peak MB | Longest /health, seconds |\n|---|---|---|---|---|")
        for name, (client, count) in cases().items():
            if re.search(arguments.only, name):
                print(f"| {name} | {measure(run, client, count)} |", flush=True)


if __name__ == "__main__":
    main()
