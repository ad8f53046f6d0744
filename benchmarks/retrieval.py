"""Retrieval with default settings, beside popularity and `implicit`'s ALS and item-kNN; and how training scales.

Each user's last event is the test. Every side gives each user ten items that they haven't seen, and this file scores
the lists. A peer gets the best of a few settings on the test itself, which flatters it.

    python benchmarks/retrieval.py --peers PYTHON [beauty|movielens|scale]... [--log FILE:USER:ITEM:TIME]

The public logs are in $SPARSELOOM_DATA, whose layout is in CONTRIBUTING.md.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from harness import COMMAND, Side, answer, run

TOP = 10
ALS_SETTINGS = [
    {"factors": 32, "regularization": 10, "alpha": 1},
    {"factors": 64, "regularization": 30, "alpha": 4},
    {"factors": 128, "regularization": 100, "alpha": 40},
]
KNN_NEIGHBOURS = 200
KNN_DECAYS = (1.0, 0.9, 0.7, 0.5)
SCALE_ITEMS = 20_000


def peers():
    """The side of `implicit`. Each function writes its lists beside the log, and returns their files and seconds."""
    warnings.filterwarnings("ignore", "Method expects CSR input")  # Of a matrix that implicit makes itself.
    from implicit.als import AlternatingLeastSquares
    from implicit.nearest_neighbours import BM25Recommender, CosineRecommender
    from scipy.sparse import csr_matrix

    def matrix(log, decay=1.0):
        users, items = log["users"], log["items"]
        ages = np.searchsorted(users, users, side="right") - 1 - np.arange(len(users))
        weights = np.maximum(decay**ages, 1e-30)
        return csr_matrix((weights, (users, items)), shape=log["shape"])

    def saved(path, name, lists):
        file = f"{path}.{name}.npy"
        np.save(file, lists)
        return file

    def als(path):
        seen = matrix(np.load(path))
        results = []
        for number, settings in enumerate(ALS_SETTINGS):
            model = AlternatingLeastSquares(**settings, random_state=0)
            start = time.perf_counter()
            model.fit(seen, show_progress=False)
            seconds = time.perf_counter() - start
            lists, _ = model.recommend(np.arange(seen.shape[0]), seen, N=TOP)
            results.append((saved(path, f"als{number}", lists), seconds))
        return results

    def knn(path):
        log = np.load(path)
        seen = matrix(log)
        results = []
        for kind in (CosineRecommender, BM25Recommender):
            model = kind(K=KNN_NEIGHBOURS)
            start = time.perf_counter()
            model.fit(seen, show_progress=False)
            seconds = time.perf_counter() - start
            for decay in KNN_DECAYS:
                lists = best_unseen(matrix(log, decay) @ model.similarity, seen)
                results.append((saved(path, f"{kind.__name__}{decay}", lists), seconds))
        return results

    def best_unseen(scores, seen):
        lists = np.full((seen.shape[0], TOP), -1)
        for user in range(seen.shape[0]):
            row = slice(*scores.indptr[user : user + 2])
            is_new = ~np.isin(scores.indices[row], seen.indices[slice(*seen.indptr[user : user + 2])])
            best = scores.indices[row][is_new][np.argsort(-scores.data[row][is_new])[:TOP]]
            lists[user, : len(best)] = best
        return lists

    return {"ALS": als, "item-kNN": knn}


def read_log(paths, user, item, when):
    """Return the users and the items, numbered from 0, by user and then by time. Ties in time are in a random order."""
    import pyarrow.csv
    import pyarrow.parquet

    def read(path):
        if path.suffix == ".parquet":
            return pyarrow.parquet.read_table(path)
        with path.open() as file:
            delimiter = "\t" if "\t" in file.readline() else ","
        return pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(delimiter=delimiter))

    tables = [read(path) for path in paths]
    users, items, times = (np.concatenate([table[name].to_numpy() for table in tables]) for name in (user, item, when))
    users = np.unique(users, return_inverse=True)[1]
    items = np.unique(items, return_inverse=True)[1]
    order = np.lexsort((np.random.default_rng(0).random(len(users)), times, users))
    return users[order], items[order]


def scores(lists, targets):
    """Return Recall and NDCG."""
    _, places = np.nonzero(lists == targets[:, None])
    return len(places) / len(targets), (1 / np.log2(places + 2)).sum() / len(targets)


def popular_lists(users, items, test_users):
    by_popularity = np.argsort(-np.bincount(items), kind="stable")
    starts = np.searchsorted(users, test_users)
    stops = np.searchsorted(users, test_users, side="right")
    lists = []
    for start, stop in zip(starts, stops, strict=True):
        candidates = by_popularity[: TOP + stop - start]
        lists.append(candidates[~np.isin(candidates, items[start:stop])][:TOP])
    return np.array(lists)


def our_lists(users, items, test_users, folder, flags):
    """Train and recommend on the command line, and return the lists and the seconds that training took."""
    import pyarrow as pa
    import pyarrow.csv

    pyarrow.csv.write_csv(pa.table({"user": users, "item": items}), folder / "events.csv")
    pyarrow.csv.write_csv(pa.table({"user": test_users}), folder / "users.csv")
    start = time.perf_counter()
    run(*COMMAND, "train", folder / "events.csv", "--user", "user", "--item", "item", "--out", folder / "run", *flags)
    seconds = time.perf_counter() - start

    text = run(*COMMAND, "recommend", folder / "run", folder / "users.csv", "--top", TOP).stdout
    lists = pyarrow.csv.read_csv(pa.py_buffer(text.encode()))["item"].to_numpy()
    return lists.reshape(len(test_users), TOP), seconds


def compare(name, users, items, peer_python, flags):
    is_last = np.append(users[1:] != users[:-1], True)
    is_test = is_last & np.append(False, users[1:] == users[:-1])
    test_users = users[is_test]
    targets = items[is_test]
    shape = (users.max() + 1, items.max() + 1)
    users = users[~is_test]
    items = items[~is_test]
    print(f"\n{name}: {len(users):,} events of {shape[0]:,} users and {shape[1]:,} items")
    print(f"  {'':12}{'Recall@10':>10}{'NDCG@10':>10}{'Seconds':>10}")

    def show(side, lists, seconds):
        recall, ndcg = scores(lists, targets)
        print(f"  {side:12}{recall:10.4f}{ndcg:10.4f}{seconds:10.1f}", flush=True)

    show("Popularity", popular_lists(users, items, test_users), 0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        np.savez(folder / "log.npz", users=users, items=items, shape=shape)
        with Side(peer_python, __file__, "--as-peer", environment={"OPENBLAS_NUM_THREADS": "1"}) as side:
            for peer in ("ALS", "item-kNN"):
                tries = [(np.load(file)[test_users], took) for file, took in side.ask(peer, str(folder / "log.npz"))]
                show(peer, *max(tries, key=lambda result: scores(result[0], targets)[1]))
        show("Sparseloom", *our_lists(users, items, test_users, folder, flags))


def write_generated_log(path, num_events, num_users):
    """Write a log in time order, in which each user keeps to a few hundred items."""
    import pyarrow as pa
    import pyarrow.parquet

    rng = np.random.default_rng(0)
    with pyarrow.parquet.ParquetWriter(path, pa.schema({"user": pa.int64(), "item": pa.int64()})) as writer:
        for start in range(0, num_events, 1 << 17):
            users = rng.integers(num_users, size=min(1 << 17, num_events - start))
            items = (users % 100 * (SCALE_ITEMS // 100) + rng.geometric(0.01, len(users))) % SCALE_ITEMS
            writer.write_table(pa.table({"user": users, "item": items}))


def scale(num_events, num_users, flags):
    """Time one epoch's whole command, and take its peak memory, on a log and on one with ten times the events.

    The users stay the same. With many, their histories grow too, so each event is more work. With few, they are full.
    """
    print(f"\nOne epoch, of {num_users:,} users and {SCALE_ITEMS:,} items")
    print(f"  {'Events':>12}{'Seconds':>10}{'CPU':>10}{'Peak MB':>10}")
    times = []
    for size in (num_events, 10 * num_events):
        with tempfile.TemporaryDirectory() as temporary:
            log = Path(temporary) / "events.parquet"
            write_generated_log(log, size, num_users)
            command = [*COMMAND, "train", log, "--user", "user", "--item", "item", "--epochs", "1", "--quiet", *flags]
            start = time.perf_counter()
            process = subprocess.Popen([*command, "--out", Path(temporary) / "run"], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            times.append(time.perf_counter() - start)
        if status:
            sys.exit("Training failed.")
        cpu = usage.ru_utime + usage.ru_stime
        print(f"  {size:12,}{times[-1]:10.1f}{cpu:10.1f}{usage.ru_maxrss / 1024:10,.0f}", flush=True)
    print(f"  Ten times the events take {times[1] / times[0]:.1f} times as long.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="beauty, movielens or scale. Default: all, unless --log is given.")
    parser.add_argument("--peers", default=sys.executable, help="A Python that has implicit.")
    parser.add_argument("--log", action="append", default=[], metavar="FILE:USER:ITEM:TIME", help="A further log.")
    parser.add_argument("--events", type=int, default=500_000, help="In the smaller generated log.")
    parser.add_argument("--users", type=int, default=50_000, help="In both generated logs.")
    parser.add_argument("--flags", default="", help="Further flags for train.")
    given = parser.parse_args()
    parts = given.parts or ([] if given.log else ["beauty", "movielens", "scale"])
    flags = given.flags.split()

    public = {
        "beauty": ("amazon-beauty/events-{}.parquet", "user", "item", "position"),
        "movielens": ("movielens/ratings-{}.csv", "userId", "movieId", "timestamp"),
    }
    for name in parts:
        if name == "scale":
            scale(given.events, given.users, flags)
            continue
        if name not in public:
            parser.error(f"There is no part {name}.")
        if "SPARSELOOM_DATA" not in os.environ:
            parser.error(f"{name} needs SPARSELOOM_DATA to name the folder of public data.")
        pattern, *columns = public[name]
        paths = [Path(os.environ["SPARSELOOM_DATA"]) / pattern.format(half) for half in ("train", "test")]
        compare(name, *read_log(paths, *columns), given.peers, flags)
    for log in given.log:
        path, *columns = log.rsplit(":", 3)
        compare(Path(path).name, *read_log([Path(path)], *columns), given.peers, flags)


if __name__ == "__main__":
    if sys.argv[1:] == ["--as-peer"]:
        answer(peers)
    else:
        main()
