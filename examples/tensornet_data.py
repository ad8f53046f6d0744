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
FILES_PER_DAY = 3


def to_id(slot, token):
    """Return a token's id. The slots of a layer share one table, so an id has to tell them apart."""
    digest = hashlib.blake2b(f"{slot}:{token}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def count_token(cell):
    """Return the token of one of Criteo's counts. Those above 2 go in buckets that widen as they grow."""
    if not cell or int(cell) <= 2:
        return cell
    return f"~{int(math.log(int(cell)) ** 2)}"


def criteo(path):
    """Yield each example's label, and its token for each slot."""
    for line in Path(path).read_text().splitlines():
        label, *cells = line.split("\t")
        counts = [count_token(cell) for cell in cells[:13]]
        yield int(label), [*counts, *cells[13:]]


def generated(num_examples, seed):
    """Yield the same for clicks whose logit is a sum of the tokens' effects. Token 0 stands for no value."""
    effects = np.random.default_rng(0).normal(0, 0.4, (len(SLOTS), 20))
    rng = np.random.default_rng(seed)
    for tokens in rng.integers(20, size=(num_examples, len(SLOTS))):
        logit = effects[np.arange(len(SLOTS)), tokens].sum() - 1
        label = int(rng.random() < 1 / (1 + math.exp(-logit)))
        yield label, [str(token or "") for token in tokens]


def serialize(uniq_id, label, tokens):
    example = tf.train.Example()
    features = example.features.feature
    features["label"].int64_list.value.append(label)
    features["uniq_id"].bytes_list.value.append(uniq_id.encode())
    for slot, token in zip(SLOTS, tokens, strict=True):
        if token:
            features[slot].int64_list.value.append(to_id(slot, token))
    return example.SerializeToString()


def write_day(folder, examples):
    folder.mkdir(parents=True, exist_ok=True)
    for part in range(FILES_PER_DAY):
        with tf.io.TFRecordWriter(str(folder / f"tf-{part:05d}")) as writer:
            for number in range(part, len(examples), FILES_PER_DAY):
                label, tokens = examples[number]
                writer.write(serialize(f"{folder.name}/{number}", label, tokens))


def write(out, train, test):
    *train_days, test_day = DAYS
    size = math.ceil(len(train) / len(train_days))
    for number, day in enumerate(train_days):
        write_day(Path(out, day), train[number * size : (number + 1) * size])
    write_day(Path(out, test_day), test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out")
    parser.add_argument("--criteo", nargs=2, metavar=("TRAIN", "TEST"))
    args = parser.parse_args()
    if args.criteo:
        train = criteo(args.criteo[0])
        test = criteo(args.criteo[1])
    else:
        train = generated(12000, seed=1)
        test = generated(3000, seed=2)
    write(args.out, list(train), list(test))
