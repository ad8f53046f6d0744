from types import SimpleNamespace

import pyarrow as pa
import pytest
from support import write_csv
from support.event_logs import GENRES, events, walks

import sparseloom as sl

NUM_ITEMS = 150


def item_name(item):
    """Text that a careless reader would change: leading zeros, numbers beyond 64 bits, and commas."""
    return (f"{item:05}", f"{10**25 + item}", f"Café, {item}", f"{2**63 + item}")[item % 4]


@pytest.fixture(scope="package")
def shop(tmp_path_factory):
    """A run on a log with a column about its users, and a joined file that has six items which are in no event."""
    folder = tmp_path_factory.mktemp("shop")
    items = walks(400, NUM_ITEMS, 9)
    log = events(items[:, :-1], "u{}".format, item_name)
    countries = [("fr", "de", "jp")[int(user[1:]) % 3] for user in log["user"].to_pylist()]
    listed = range(NUM_ITEMS + 6)
    genres = pa.table({"item": list(map(item_name, listed)), "genre": [GENRES[item % 6] for item in listed]})
    model = sl.train(
        write_csv(log.append_column("country", pa.array(countries)), folder / "events.csv"),
        user="user",
        item="item",
        time="time",
        join=f"{write_csv(genres, folder / 'items.csv')}:item",
        dim=16,
        epochs=8,
        threads=1,
        out=folder / "run",
        quiet=True,
    )
    return SimpleNamespace(
        run=folder / "run",
        model=model,
        users=[f"u{user}" for user in range(len(items))],
        seen=[list(map(item_name, row)) for row in items[:, :-1].tolist()],
        last=events(items[:, -1:], "u{}".format, item_name, first_time=8),
        genre_of=dict(zip(*genres.to_pydict().values(), strict=True)),
        new_items=genres["item"].to_pylist()[NUM_ITEMS:],
    )
