"""One request over a large catalogue: its time, and how much of the exact top 10 it finds.

    python benchmarks/nearest_items.py [--items N] [--topics N] [--libraries] [--run DIR]

It trains a model on a generated log, with default settings but for the epochs. Then it times POST /v1/recommend from
one client, with the index and with --exact. Each user keeps mostly to one topic, and most items are rare. Fewer topics
put more items close together, which is harder for an index.

`--libraries` instead searches the same vectors on one thread, beside the graphs of Faiss and USearch. That is best done
at 200,000 items, and needs `pip install usearch`.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from harness import COMMAND, run
from serving import latencies, started

import sparseloom as sl
from sparseloom.kernels import parallel
from sparseloom.retrieval.approximate import ApproximateSearch
from sparseloom.retrieval.item_sets import ItemSets
from sparseloom.retrieval.search import ExactSearch

TOP = 10
QUERIES = 200
SAMPLE_QUERIES = 128
EVENTS_AN_ITEM = 3
EVENTS_A_USER = 10
SHARE_OFF_TOPIC = 0.1
BREADTHS = (64, 256, 1024)


def write_log(path, num_items, num_topics):
    """Write a log that has every item. Item i is of the topic i % num_topics, in which the lowest are most popular."""
    rng = np.random.default_rng(0)
    num_users = num_items * EVENTS_AN_ITEM // EVENTS_A_USER
    num_drawn = num_items * (EVENTS_AN_ITEM - 1)
    places = (num_items // num_topics) ** rng.random(num_drawn)
    drawn = (places.astype(int) - 1) * num_topics + rng.integers(num_topics, size=num_drawn)
    items = rng.permutation(np.append(np.arange(num_items), drawn))

    users = rng.integers(num_users // num_topics, size=len(items)) * num_topics + items % num_topics
    users = np.where(rng.random(len(items)) < SHARE_OFF_TOPIC, rng.integers(num_users, size=len(items)), users)
    pq.write_table(pa.table({"user": users, "item": items}), path)


def train(folder, num_items, num_topics, epochs):
    with tempfile.TemporaryDirectory() as temporary:
        log = Path(temporary) / "events.parquet"
        write_log(log, num_items, num_topics)
        run(*COMMAND, "train", log, "--user", "user", "--item", "item", "--epochs", epochs, "--out", folder)


def time_servers(folder):
    truth = sl.load(folder).recommend(range(QUERIES), top=TOP)["item"].to_numpy().reshape(QUERIES, TOP)
    bodies = [json.dumps({"context": {"user": user}, "top": TOP}).encode() for user in range(QUERIES)]
    client = build_opener(ProxyHandler({}))
    print("| Served | Start, s | p50, ms | p99, ms | CPU, ms | Of the exact top 10 |")
    print("|---|---|---|---|---|---|")
    for flags in ([], ["--exact"]):
        start = time.perf_counter()
        with started("serve", folder, *flags) as (process, port):
            load_seconds = time.perf_counter() - start
            found = [json.load(client.open(f"http://127.0.0.1:{port}/v1/recommend", body))["items"] for body in bodies]
            server = psutil.Process(process.pid)
            cpu_before = sum(server.cpu_times()[:2])
            times = latencies(port, bodies, seconds=2, route="/v1/recommend")
            cpu_ms = 1000 * (sum(server.cpu_times()[:2]) - cpu_before) / len(times)
            model = json.load(client.open(f"http://127.0.0.1:{port}/v1/model"))
        p50, p99 = np.percentile(times, [50, 99])
        agreement = np.mean(list(map(np.isin, truth, found)))
        name = f"{model['items']:,} items, {model['search']}"
        print(f"| {name} | {load_seconds:.1f} | {p50:.2f} | {p99:.2f} | {cpu_ms:.2f} | {agreement:.1%} |", flush=True)


def ours(search):
    return {"": lambda query: search.top(query[None, :], TOP, ItemSets.empty(1)).indices[0]}


def faiss_graph(items):
    import faiss

    faiss.omp_set_num_threads(1)
    index = faiss.IndexHNSWFlat(items.shape[1], 16, faiss.METRIC_INNER_PRODUCT)
    index.add(items)

    def with_breadth(breadth):
        parameters = faiss.SearchParametersHNSW(efSearch=breadth)
        return lambda query: index.search(query[None, :], TOP, params=parameters)[1][0]

    return {f", {breadth} wide": with_breadth(breadth) for breadth in BREADTHS}


def usearch_graph(items):
    from usearch.index import Index

    index = Index(ndim=items.shape[1], metric="ip", dtype="f16", connectivity=16, expansion_add=40)
    index.add(np.arange(len(items)), items, threads=1)

    def with_breadth(breadth):
        def search(query):
            index.expansion_search = breadth
            return index.search(query, TOP, threads=1).keys

        return search

    return {f", {breadth} wide": with_breadth(breadth) for breadth in BREADTHS}


def exported_vectors(folder):
    with tempfile.TemporaryDirectory() as temporary:
        run(*COMMAND, "export", folder, "--out", Path(temporary) / "export")
        embeddings = pq.read_table(Path(temporary) / "export/items.parquet")["embedding"].combine_chunks()
    return np.array(embeddings.flatten()).reshape(len(embeddings), -1)


def time_searches(folder):
    """In seconds of CPU, without any seen items to leave out."""
    items = exported_vectors(folder)
    sample, queries = np.split(sl.load(folder).user_vectors(range(SAMPLE_QUERIES + QUERIES)), [SAMPLE_QUERIES])
    exact = ExactSearch(items)
    truth = exact.top(queries, TOP, ItemSets.empty(QUERIES)).indices
    builders = {
        "Exact": lambda: ours(exact),
        "Ours: Faiss's 4-bit codes, rescored": lambda: ours(ApproximateSearch(exact, sample)),
        "Faiss's HNSW": lambda: faiss_graph(items),
        "USearch's HNSW": lambda: usearch_graph(items),
    }

    print(f"| {len(items):,} items of dim {items.shape[1]} | Build, s | p50, ms | p99, ms | Of the exact top 10 |")
    print("|---|---|---|---|---|")
    for name, build in builders.items():
        start = time.process_time()
        searches = build()
        build_seconds = time.process_time() - start
        for setting, search in searches.items():
            times = []
            shares = []
            for query, best in zip(queries, truth, strict=True):
                start = time.process_time()
                found = search(query)
                times.append(1000 * (time.process_time() - start))
                shares.append(np.isin(best, found).mean())
            p50, p99 = np.percentile(times, [50, 99])
            print(f"| {name}{setting} | {build_seconds:.1f} | {p50:.2f} | {p99:.2f} | {np.mean(shares):.1%} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--topics", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--libraries", action="store_true")
    parser.add_argument("--run", type=Path, help="A folder to keep the model in. One that exists is used as it is.")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        folder = given.run or Path(temporary) / "run"
        if not folder.exists():
            train(folder, given.items, given.topics, given.epochs)
        if given.libraries:
            with parallel.limit(1):
                time_searches(folder)
        else:
            time_servers(folder)


if __name__ == "__main__":
    main()
