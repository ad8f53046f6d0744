"""Write day folders of TFRecords for the other tensornet_*.py examples.

    python examples/tensornet_data.py data                                    # generated clicks
    python examples/tensornet_data.py data --criteo train.tsv test.tsv        # Criteo's raw layout

Each example has a `label`, a `uniq_id`, and a list of ids for each of the slots "1" to "39" that it has a value in. The
last day is for testing.
"""

import argparse
import hashlib
import math
from pathlib import Path

import numpy as np
import tensorflow as tf

SLOTS = [str(number) for number in range(1, 40)]
DAYS = ["2026-01-01", "2026-01-02", "2026-01-03", "2026-01-04"]
FILES_A_DAY = 3


def sign(slot, token):
    """The slots of a layer share one table, so an id has to tell them apart."""
    return int.from_bytes(hashlib.blake2b(f"{slot}:{token}".encode(), digest_size=8).digest(), "little", signed=True)


def criteo(path):
    """Counts above 2 go in buckets that widen as they grow."""
    for line in Path(path).read_text().splitlines():
        label, *cells = line.split("\t")
        counts = [cell and (cell if int(cell) <= 2 else f"~{int(math.log(int(cell)) ** 2)}") for cell in cells[:13]]
        yield int(label), [*counts, *cells[13:]]


def generated(count, seed):
    effects, rng = np.random.default_rng(0).normal(0, 0.4, (len(SLOTS), 20)), np.random.default_rng(seed)
    for tokens in rng.integers(20, size=(count, len(SLOTS))):
        logit = effects[np.arange(len(SLOTS)), tokens].sum() - 1
        yield int(rng.random() < 1 / (1 + math.exp(-logit))), [str(token or "") for token in tokens]


def write_day(folder, rows):
    folder.mkdir(parents=True, exist_ok=True)
    for part in range(FILES_A_DAY):
        with tf.io.TFRecordWriter(str(folder / f"tf-{part:05d}")) as writer:
            for number in range(part, len(rows), FILES_A_DAY):
                (label, tokens), example = rows[number], tf.train.Example()
                features = example.features.feature
                features["label"].int64_list.value.append(label)
                features["uniq_id"].bytes_list.value.append(f"{folder.name}/{number}".encode())
                for slot, token in zip(SLOTS, tokens, strict=True):
                    if token:
                        features[slot].int64_list.value.append(sign(slot, token))
                writer.write(example.SerializeToString())


def write(out, train, test):
    size = math.ceil(len(train) / (len(DAYS) - 1))
    for number, day in enumerate(DAYS[:-1]):
        write_day(Path(out, day), train[number * size : (number + 1) * size])
    write_day(Path(out, DAYS[-1]), test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out")
    parser.add_argument("--criteo", nargs=2, metavar=("TRAIN", "TEST"))
    given = parser.parse_args()
    sources = map(criteo, given.criteo) if given.criteo else (generated(12000, 1), generated(3000, 2))
    write(given.out, *map(list, sources))
