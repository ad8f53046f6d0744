"""One request over a large catalogue: its time, and how much of the exact top 10 it finds.

python benchmarks/nearest_items.py [--items N] [--dim N] [--libraries | --served]

The vectors are shaped like trained ones. Their spectrum falls off slowly, topics overlap, most items are so rare that
they are largely noise, and a user's vector lies off the items, as it comes from another tower. `--libraries` also
builds the graphs of Faiss and USearch, which is best done at 100,000 items, and needs `pip install usearch`.
Everything runs on one thread.

`--served` instead gives such vectors to a model, and times `sparseloom serve`: how long it takes to load, and
POST /v1/recommend from one client, with each user's seen items left out. A million items take 5 GB of memory.
"""

import argparse
import json
import tempfile
import time
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
from serving import latencies, started

import sparseloom as sl
from sparseloom.kernels import parallel
from sparseloom.retrieval.approximate import ApproximateSearch
from sparseloom.retrieval.item_sets import ItemSets
from sparseloom.retrieval.search import ExactSearch

TOP = 10
QUERIES = 200
SAMPLE_QUERIES = 128
TOPICS = 2000
HISTORY = 8
EVENTS_A_USER = 20


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def trained_like(num_items, dim):
    """Return the vectors of some items, and the matrix that turns one into what it adds to a history."""
    rng = np.random.default_rng(0)
    rotation, _ = np.linalg.qr(rng.normal(size=(dim, dim)))
    spectrum = np.arange(1, dim + 1) ** -0.35
    topics = unit((rng.normal(size=(TOPICS, dim)) * spectrum) @ rotation).astype(np.float32)

    items = np.empty((num_items, dim), np.float32)
    main_topics = (TOPICS * rng.random(num_items) ** 2).astype(int)
    for start in range(0, num_items, 50_000):
        main = main_topics[start : start + 50_000]
        noise = rng.standard_normal((len(main), dim), np.float32) / np.float32(np.sqrt(dim))
        noisiness = rng.uniform(0.7, 2.5, (len(main), 1)).astype(np.float32)
        side = topics[rng.integers(TOPICS, size=len(main))]
        items[start : start + len(main)] = unit(topics[main] + 0.6 * side + noisiness * noise)

    other_tower = np.eye(dim) + 0.7 * rng.normal(size=(dim, dim)) / np.sqrt(dim)
    return items, other_tower.astype(np.float32)


def users_like(items, other_tower, count):
    histories = items[np.random.default_rng(1).integers(len(items), size=(count, HISTORY))]
    tastes = np.einsum("h,uhd->ud", 0.7 ** np.arange(HISTORY), histories)
    return unit(tastes @ other_tower).astype(np.float32)


def ours(search):
    return lambda query: search.top(query[None, :], TOP, ItemSets.empty(1)).indices[0]


def faiss_graph(items):
    import faiss

    faiss.omp_set_num_threads(1)
    index = faiss.IndexHNSWFlat(items.shape[1], 16, faiss.METRIC_INNER_PRODUCT)
    index.add(items)

    def with_breadth(breadth):
        parameters = faiss.SearchParametersHNSW(efSearch=breadth)
        return lambda query: index.search(query[None, :], TOP, params=parameters)[1][0]

    return {f", {breadth} wide": with_breadth(breadth) for breadth in (256, 1024, 4096)}


def usearch_graph(items):
    from usearch.index import Index

    index = Index(ndim=items.shape[1], metric="ip", dtype="f16", connectivity=16, expansion_add=40)
    index.add(np.arange(len(items)), items, threads=1)

    def with_breadth(breadth):
        def search(query):
            index.expansion_search = breadth
            return index.search(query, TOP, threads=1).keys

        return search

    return {f", {breadth} wide": with_breadth(breadth) for breadth in (256, 1024, 4096)}


def save_model(num_items, dim, folder):
    """Save a model in whose log every item comes once. Return the exact lists of its first users."""
    items, other_tower = trained_like(num_items, dim)
    ids = np.arange(num_items)
    log = {"user": ids // EVENTS_A_USER, "item": ids}
    model = sl.train(log, user="user", item="item", dim=dim, epochs=1, max_steps=1, publish_anyway=True, quiet=True)
    for part in np.array_split(ids, 20):
        model.store["item"].assign(part, items[part])
        model.store["item:history"].assign(part, items[part] @ other_tower)
    del items
    model.save(folder)
    return model.recommend(range(QUERIES), top=TOP)["item"].to_numpy().reshape(QUERIES, TOP)


def time_server(num_items, dim):
    bodies = [json.dumps({"context": {"user": user}, "top": TOP}).encode() for user in range(QUERIES)]
    with tempfile.TemporaryDirectory() as run:
        truth = save_model(num_items, dim, run)
        start = time.perf_counter()
        with started("-m", "sparseloom", "serve", run, "--listen", "127.0.0.1:0", "--threads", 1) as port:
            load_seconds = time.perf_counter() - start
            client = build_opener(ProxyHandler({}))
            found = [json.load(client.open(f"http://127.0.0.1:{port}/v1/recommend", body))["items"] for body in bodies]
            [server] = psutil.Process().children()
            cpu_before = sum(server.cpu_times()[:2])
            times = latencies(port, "/v1/recommend", bodies, seconds=3)
            cpu_ms = 1000 * (sum(server.cpu_times()[:2]) - cpu_before) / len(times)
            search = json.load(client.open(f"http://127.0.0.1:{port}/v1/model"))["search"]
    p50, p99 = np.percentile(times, [50, 99])
    agreement = np.mean(list(map(np.isin, truth, found)))
    print(f"| {num_items:,} items of dim {dim} | Start, s | p50, ms | p99, ms | CPU, ms | Of the exact top 10 |")
    print("|---|---|---|---|---|---|")
    print(f"| Served, {search} | {load_seconds:.1f} | {p50:.2f} | {p99:.2f} | {cpu_ms:.2f} | {agreement:.1%} |")


def time_searches(num_items, dim, with_libraries):
    items, other_tower = trained_like(num_items, dim)
    users = users_like(items, other_tower, SAMPLE_QUERIES + QUERIES)
    sample = users[:SAMPLE_QUERIES]
    queries = users[SAMPLE_QUERIES:]
    exact = ExactSearch(items)
    exact.top(queries[:1], TOP, ItemSets.empty(1))
    start = time.process_time()
    truth = exact.top(queries, TOP, ItemSets.empty(QUERIES)).indices
    print(f"Exact search in a batch: {1000 * (time.process_time() - start) / QUERIES:.2f} ms a user\n")

    builders = {
        "Exact": lambda: {"": ours(exact)},
        "Ours: Faiss's 4-bit codes, rescored": lambda: {"": ours(ApproximateSearch(exact, sample))},
    }
    if with_libraries:
        builders |= {"Faiss's HNSW": lambda: faiss_graph(items), "USearch's HNSW": lambda: usearch_graph(items)}

    print(f"| {num_items:,} items of dim {dim} | Build, s | p50, ms | p99, ms | Of the exact top 10 |")
    print("|---|---|---|---|---|")
    for name, build in builders.items():
        start = time.process_time()
        searches = build()
        build_seconds = time.process_time() - start
        for setting, search in searches.items():
            times = []
            shares = []
            for query, best in list(zip(queries, truth, strict=True))[: 20 if name == "Exact" else None]:
                start = time.process_time()
                found = search(query)
                times.append(1000 * (time.process_time() - start))
                shares.append(np.isin(best, found).mean())
            p50, p99 = np.percentile(times, [50, 99])
            print(f"| {name}{setting} | {build_seconds:.1f} | {p50:.2f} | {p99:.2f} | {np.mean(shares):.1%} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--dim", type=int, default=128)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--libraries", action="store_true")
    mode.add_argument("--served", action="store_true")
    arguments = parser.parse_args()
    with parallel.limit(1):
        if arguments.served:
            time_server(arguments.items, arguments.dim)
        else:
            time_searches(arguments.items, arguments.dim, arguments.libraries)


if __name__ == "__main__":
    main()
