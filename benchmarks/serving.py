"""`sparseloom serve` with DeepFM on Criteo, beside the baseline release's.

python benchmarks/serving.py "$SPARSELOOM_DATA" [--seconds S]

The release trains the model, and both serve it over loopback. They take turns, so that they share any noise. Times are
for one client that waits for each answer, and rates for four. Criteo doesn't say which columns are about the user, so
the first 26 stand for a context.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
from harness import BASELINE_COMMIT, COMMAND, alternate, baseline_environment, run

NAMES = [*(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
CONTEXT, CANDIDATE = NAMES[:26], NAMES[26:]
CLIENTS, TURNS = 4, 5
TARGET = 2


@contextmanager
def started(*arguments, environment=None):
    """Yield the process of a command that listens, and its port."""
    command = [*COMMAND, *map(str, arguments), "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | (environment or {})) as process:
        try:
            yield process, int(process.stdout.readline().rpartition(":")[2])
        finally:
            process.terminate()


@contextmanager
def connected(port, route="/v1/predict"):
    """Yield a function from a body to its answer. A bare socket, since an HTTP client's own time would count."""
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n".encode()
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as answers:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def post(body):
            connection.sendall(head % len(body) + body)
            header = answers.readline()
            while (line := answers.readline()).strip():
                header += line
            assert header, "The server closed the connection."
            answer = answers.read(int(re.search(rb"content-length: (\d+)", header)[1]))
            assert header.startswith(b"HTTP/1.1 200"), answer
            return answer

        yield post


def latencies(port, bodies, seconds, route="/v1/predict"):
    """In milliseconds."""
    times, bodies = [], cycle(bodies)
    with connected(port, route) as post:
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            post(next(bodies))
            times.append(1000 * (time.perf_counter() - start))
    return times


def throughput(port, bodies, seconds):
    with ThreadPoolExecutor(CLIENTS) as pool:
        start = time.perf_counter()
        count = sum(pool.map(lambda _: len(latencies(port, bodies, seconds)), range(CLIENTS)))
        return count / (time.perf_counter() - start)


def requests_of(path):
    """By their kind."""
    rows = []
    for line in path.read_text().splitlines():
        cells = [cell or None for cell in line.split("\t")[1:]]
        rows.append(dict(zip(NAMES, [cell and int(cell) for cell in cells[:13]] + cells[13:], strict=True)))

    def with_context(part):
        instances = [{name: row[name] for name in CANDIDATE} for row in part]
        return {"context": {name: part[0][name] for name in CONTEXT}, "instances": instances}

    parts = [rows[start : start + 500] for start in range(0, len(rows) - 500, 100)]
    return {
        "500 candidates of 13 columns, and a context of 26": [with_context(part) for part in parts],
        "500 instances of 39 columns": [{"instances": part} for part in parts],
        "1 instance": [{"instances": [row]} for row in rows[:500]],
    }


def check_agreement(ports, body):
    answers = []
    for port in ports:
        with connected(port) as post:
            answers.append(json.loads(post(body))["predictions"])
    np.testing.assert_allclose(*answers, atol=1e-5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seconds", type=float, default=5, help="For each rate. Times get half as long.")
    arguments = parser.parse_args()
    turn = arguments.seconds / TURNS
    criteo = arguments.data / "criteo"
    sides = {"This tree": None, BASELINE_COMMIT: baseline_environment()}

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        options = ["--model", "deepfm", "--epochs", 1, "--out", folder]
        run(*COMMAND, "train", criteo / "train.tsv", *options, environment=sides[BASELINE_COMMIT])
        ports = {
            side: stack.enter_context(started("serve", folder, environment=variables))[1]
            for side, variables in sides.items()
        }
        print("| Request | Server | p50, ms | p99, ms | Requests a second | Range |\n|---|---|---|---|---|---|")
        ratios = {}
        for kind, requests in requests_of(criteo / "test.tsv").items():
            bodies = [json.dumps(request).encode() for request in requests]
            check_agreement(ports.values(), bodies[0])
            times = {side: [] for side in sides}
            for _ in range(TURNS):
                for side, port in ports.items():
                    times[side] += latencies(port, bodies, turn / 2)
            measures = {side: partial(throughput, port, bodies, turn) for side, port in ports.items()}
            rates, ranges = alternate(measures, TURNS)
            for side in sides:
                p50, p99 = np.percentile(times[side], [50, 99])
                low, high = ranges[side]
                print(f"| {kind} | {side} | {p50:.2f} | {p99:.2f} | {rates[side]:,.0f} | {low:,.0f} to {high:,.0f} |")
            ratios[kind] = rates["This tree"] / rates[BASELINE_COMMIT]

    print(f"\nTimes the release's rate. The target for 500 is {TARGET}.")
    for kind, ratio in ratios.items():
        print(f"  {kind}: {ratio:.2f}")


if __name__ == "__main__":
    main()
