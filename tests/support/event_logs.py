"""Generated logs of who did what. A user keeps to one genre, and mostly goes on to one of the next few items in it."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

GENRES = ("Action", "Comedy", "Drama", "Horror", "Romance", "Western")


def walks(num_users, num_items, length, seed=0):
    """[users, length]: each user's distinct items in order. Item i is of the genre i % 6."""
    rng = np.random.default_rng(seed)
    per_genre = num_items // len(GENRES)
    steps = rng.integers(1, 3, (num_users, length))
    places = (rng.integers(per_genre, size=(num_users, 1)) + steps.cumsum(axis=1)) % per_genre
    assert 2 * length <= per_genre
    return places * len(GENRES) + rng.integers(len(GENRES), size=(num_users, 1))


def events(items, user_name=str, item_name=str, first_time=0):
    """The log of some walks, with every user's first event before anyone's second."""
    times, users = np.indices(items.T.shape).reshape(2, -1)
    return pa.table(
        {
            "user": [user_name(user) for user in users.tolist()],
            "item": [item_name(item) for item in items.T.ravel().tolist()],
            "time": 1_700_000_000 + 3600 * (first_time + times),
        }
    )


def write_for_the_manual():
    """Write the files that the pages on recommending read."""
    items = walks(300, 150, 9)
    names = {"user_name": lambda user: f"user-{user}" if user else "ann", "item_name": "sku-{:04}".format}
    pa.csv.write_csv(events(items[:, :-1], **names), "events.csv")
    pa.csv.write_csv(events(items[:, -1:], **names, first_time=8), "later-events.csv")
    Path("users.csv").write_text("user\nann\nnewcomer\n")

    log = events(items + 1, user_name=lambda user: user + 1, item_name=int)
    stars = 1.5 + np.asarray(log["item"]) % 4 + np.random.default_rng(0).integers(2, size=len(log)) / 2
    Path("movielens").mkdir()
    ratings = {"userId": log["user"], "movieId": log["item"], "rating": stars, "timestamp": log["time"]}
    pa.csv.write_csv(pa.table(ratings), "movielens/ratings.csv")
    movies = {
        "movieId": range(1, 161),
        "title": [f"Movie {item}, The (1995)" for item in range(160)],
        "genres": [GENRES[item % 6] + "|Children" * (item % 5 == 0) for item in range(160)],
    }
    pa.csv.write_csv(pa.table(movies), "movielens/movies.csv")
