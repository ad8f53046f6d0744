"""One request over a large catalogue: its time, and how much of the exact top 10 it finds.

python benchmarks/nearest_items.py [--items N] [--dim N] [--libraries]

The vectors are shaped like trained ones. Their spectrum falls off slowly, topics overlap, most items are so rare that
they are largely noise, and a user's vector lies off the items, as it comes from another tower. `--libraries` also
builds the graphs of Faiss and USearch, which is best done at 100,000 items, and needs `pip install usearch`.
Everything runs on one thread.
"""

import argparse
import time

import numpy as np

from sparseloom.kernels import parallel
from sparseloom.retrieval.approximate import ApproximateSearch
from sparseloom.retrieval.item_sets import ItemSets
from sparseloom.retrieval.search import ExactSearch

TOP = 10
QUERIES = 200
SAMPLE_QUERIES = 128
TOPICS = 2000
HISTORY = 8


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def trained_like(num_items, dim, num_queries):
    """Return the vectors of some items and of some users."""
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

    recency = 0.7 ** np.arange(HISTORY)
    tastes = np.einsum("h,qhd->qd", recency, items[rng.integers(num_items, size=(num_queries, HISTORY))])
    other_tower = np.eye(dim) + 0.7 * rng.normal(size=(dim, dim)) / np.sqrt(dim)
    return items, unit(tastes @ other_tower).astype(np.float32)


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--libraries", action="store_true")
    arguments = parser.parse_args()

    items, users = trained_like(arguments.items, arguments.dim, SAMPLE_QUERIES + QUERIES)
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
    if arguments.libraries:
        builders |= {"Faiss's HNSW": lambda: faiss_graph(items), "USearch's HNSW": lambda: usearch_graph(items)}

    print(f"| {arguments.items:,} items of dim {arguments.dim} | Build, s | p50, ms | p99, ms | Of the exact top 10 |")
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


if __name__ == "__main__":
    with parallel.limit(1):
        main()
