"""A generated log with every kind of derived feature, and a model of it."""

import numpy as np
import pyarrow as pa

from support import train, write_csv

TAGS = np.array(["red", "green", "blue", "Größe"])


def brand_of(items):
    return [f"brand-{item % 3}" for item in items]


def rich_log(rows, seed=0):
    rng, effects = np.random.default_rng(seed), np.random.default_rng(0)
    user, item, price = rng.integers(30, size=rows), rng.integers(20, size=rows), rng.lognormal(2, 1, rows).round(2)
    seconds = rng.integers(14 * 86400, size=rows)
    has_tag = rng.random((rows, len(TAGS))) < 0.3
    logits = effects.normal(size=30)[user] + effects.normal(size=20)[item] + item % 3 - 0.5 * np.log(price)
    logits += has_tag[:, 0] + 1.5 * (seconds % 86400 < 43200) - 1
    return pa.table(
        {
            "click": (rng.random(rows) < 1 / (1 + np.exp(-logits))).astype(np.int64),
            "user": [f"u{each}" for each in user],
            "item": item,
            "price": pa.array(price, mask=rng.random(rows) < 0.1),
            "tags": ["|".join(TAGS[each]) for each in has_tag],
            "title": [f"a {word} thing" for word in rng.choice(TAGS, rows)],
            "ts": 1_700_006_400 + seconds,  # From a midnight on.
            "noise": [f"n{each}" for each in rng.integers(5, size=rows)],
            "slot": rng.integers(1, 4, rows),
            "w": rng.uniform(0.5, 2, rows),
        }
    )


def rich_model(folder, **options):
    items = write_csv(pa.table({"item": range(20), "brand": brand_of(range(20))}), folder / "items.csv")
    roles = {"categorical": "item", "multi": "tags", "text": "title", "time": "ts", "position": "slot", "weight": "w"}
    derived = {"join": f"{items}:item", "cross": ["user,item", "tags,ts:hour"], "counts": "user"}
    return train(rich_log(6000), **{"out": folder / "run", "epochs": 2, **roles, **derived, **options})
