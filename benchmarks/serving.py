"""`sparseloom serve` with DeepFM on Criteo, beside an empty FastAPI route given the same body.

python benchmarks/serving.py "$SPARSELOOM_DATA" [--seconds S]

Times are for one client that waits for each answer, over loopback. The servers take turns, so that they share any
noise. There are two empty routes: one takes its JSON body as a FastAPI route ordinarily does, and the other only
receives the bytes. The aim is twice the empty route's time plus the module's forward pass on rows already embedded.
"""

import argparse
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path

import numpy as np

NAMES = [*(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
CLIENTS, TURNS = 4, 10


def empty_server():
    import uvicorn
    from fastapi import FastAPI, Request

    from sparseloom.remote.address import Address
    from sparseloom.serving.server import bind, uvicorn_config

    app = FastAPI()

    @app.post("/json")
    async def parsed(body: dict):
        return {}

    @app.post("/bytes")
    async def received(request: Request):
        await request.body()
        return {}

    listener = bind(Address("127.0.0.1", 0))
    listener.listen()
    print(f"listening on 127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn_config(app)).run([listener])


@contextmanager
def started(*arguments):
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(process.stdout.readline().rpartition(":")[2])
        finally:
            process.terminate()


def latencies(port, path, bodies, seconds):
    """In milliseconds. A bare socket, since an HTTP client's own time would count towards both servers'."""
    head = b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    requests, times = cycle([head % (path.encode(), len(body)) + body for body in bodies]), []
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as answers:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            connection.sendall(next(requests))
            header = b"".join(iter(answers.readline, b"\r\n"))
            answer = answers.read(int(re.search(rb"content-length: (\d+)", header)[1]))
            times.append(1000 * (time.perf_counter() - start))
            assert header.startswith(b"HTTP/1.1 200"), answer
    return times


def throughput(port, path, bodies, seconds):
    with ThreadPoolExecutor(CLIENTS) as pool:
        start = time.perf_counter()
        count = sum(pool.map(lambda _: len(latencies(port, path, bodies, seconds)), range(CLIENTS)))
        return count / (time.perf_counter() - start)


def forward_times(model, path, candidates, seconds):
    """From rows that have been looked up to predictions."""
    from sparseloom.data.loader import encode_all
    from sparseloom.data.source import Source
    from sparseloom.training.model import scorer_of

    examples = next(encode_all(Source(path), scorer_of(model).schema)).part(0, candidates)
    predictor, times = scorer_of(model).predictor, []
    rows, slices = predictor.look_up(examples)
    predictor.load_weights()
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        predictor.model.outputs(rows, slices)
        times.append(1000 * (time.perf_counter() - start))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seconds", type=float, default=5, help="For each route and size.")
    arguments = parser.parse_args()

    import sparseloom as sl

    rows = []
    for line in (arguments.data / "criteo" / "test.tsv").read_text().splitlines():
        cells = [cell or None for cell in line.split("\t")[1:]]
        rows.append(dict(zip(NAMES, [cell and int(cell) for cell in cells[:13]] + cells[13:], strict=True)))

    with tempfile.TemporaryDirectory() as run, ExitStack() as stack:
        model = sl.train(arguments.data / "criteo" / "train.tsv", model="deepfm", epochs=1, out=run, quiet=True)
        served = stack.enter_context(started("-m", "sparseloom", "serve", run, "--listen", "127.0.0.1:0"))
        empty = stack.enter_context(started(__file__, "--empty"))
        routes = {"serve": (served, "/v1/predict"), "empty, JSON": (empty, "/json"), "empty, bytes": (empty, "/bytes")}
        print(
            f"| Candidates | Route | p50, ms | p99, ms | Requests a second, {CLIENTS} clients |\n|---|---|---|---|---|"
        )
        aims = []
        for candidates in (1, 500):
            starts = range(0, len(rows) - candidates, candidates)[:500]
            bodies = [json.dumps({"instances": rows[at : at + candidates]}).encode() for at in starts]
            times, turn = {name: [] for name in (*routes, "forward pass")}, arguments.seconds / TURNS
            for route in routes.values():
                latencies(*route, bodies, 0.2)
            for _ in range(TURNS):
                for name, route in routes.items():
                    times[name] += latencies(*route, bodies, turn)
                times["forward pass"] += forward_times(
                    model, arguments.data / "criteo" / "test.tsv", candidates, turn / 4
                )
            for name, each in times.items():
                rate = f"{throughput(*routes[name], bodies, arguments.seconds / 2):,.0f}" if name in routes else ""
                print(f"| {candidates} | {name} | {np.median(each):.2f} | {np.percentile(each, 99):.2f} | {rate} |")
            p50 = {name: np.median(each) for name, each in times.items()}
            for name in ("empty, JSON", "empty, bytes"):
                aim = 2 * p50[name] + p50["forward pass"]
                aims.append(f"{candidates} against {name}: {p50['serve']:.2f} ms, and the aim is {aim:.2f}")
        print("", *aims, sep="\n")


if __name__ == "__main__":
    empty_server() if sys.argv[1:] == ["--empty"] else main()
