"""`recommend`, `similar`, `eval` and `export` on a trained model, against NumPy over its exported vectors."""

import csv
import io
import json
import math
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_same_bits, command, summary, train, write_csv
from support.event_logs import events, walks

import sparseloom as sl
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.histories import reading
from sparseloom.inference.model import scorer_of


@pytest.fixture(scope="module")
def exported(shop, tmp_path_factory):
    """The items, and their vectors."""
    folder = tmp_path_factory.mktemp("export") / "out"
    command("export", shop.run, "--out", folder)
    table = pq.read_table(folder / "items.parquet")
    assert json.loads((folder / "model.json").read_text())["items"]["rows"] == len(table)
    return table["item"].to_pylist(), np.array(table["embedding"].to_pylist())


def lists_of(table, column="item"):
    lists = []
    for row in table.to_pylist():
        if row["rank"] == 1:
            lists.append([])
        lists[-1].append(row[column])
        assert row["rank"] == len(lists[-1])
    return lists


def by_popularity(shop, items):
    counts = Counter(item for seen in shop.seen for item in seen)
    return sorted(items, key=lambda item: (-counts[item], sl.ids([item])[0]))


def test_a_list_has_the_unseen_items_with_the_highest_scores(shop, exported):
    items, vectors = exported
    table = shop.model.recommend(shop.users, top=7)
    scores = shop.model.user_vectors(shop.users) @ vectors.T

    assert sorted(items) == sorted(shop.genre_of)
    assert table.column_names == ["user", "rank", "item", "score", "popular"]
    assert table["user"].to_pylist() == np.repeat(shop.users, 7).tolist()
    assert not any(table["popular"].to_pylist())
    for user, (listed, given) in enumerate(zip(lists_of(table), lists_of(table, "score"), strict=True)):
        unseen = {item: score for item, score in zip(items, scores[user], strict=True) if item not in shop.seen[user]}
        assert given == pytest.approx(sorted(unseen.values(), reverse=True)[:7], abs=1e-5)
        assert given == pytest.approx([unseen[item] for item in listed], abs=1e-5)


def test_a_list_is_the_same_alone_in_any_form_and_on_any_threads(shop, tmp_path):
    together = sl.load(shop.run, threads=2).recommend(shop.users, top=5)
    file = write_csv(pa.table({"USER": ["u7"], "unused": [1]}), tmp_path / "users.csv")
    frames = [{"user": ["u7"]}, pd.DataFrame({"user": ["u7"]}), pl.DataFrame({"user": ["u7"]})]
    columns = [("u7",), {"u7"}, np.array(["u7"]), pd.Series(["u7"]), pl.Series(["u7"]), pa.chunked_array([["u7"]])]

    for form in (file, str(file), *frames, *columns):
        assert shop.model.recommend(form, top=5).to_pylist() == together[35:40].to_pylist()
    assert shop.model.recommend([]).column_names == together.column_names


def test_the_command_prints_items_as_they_were_written(shop, tmp_path):
    file = write_csv(pa.table({"user": ["u1", "nobody"]}), tmp_path / "users.csv")
    header, *rows = csv.reader(io.StringIO(command("recommend", shop.run, file, "--top", 10**9)))
    known = [row for row in rows if row[0] == "u1"]
    unknown = [row for row in rows if row[0] == "nobody"]

    assert header == ["user", "rank", "item", "score", "popular"]
    assert sorted(row[2] for row in known) == sorted(shop.genre_of.keys() - shop.seen[1])
    assert [row[2] for row in unknown] == by_popularity(shop, shop.genre_of)
    assert ({row[4] for row in known}, {row[4] for row in unknown}) == ({"false"}, {"true"})
    assert sum(float(row[3]) for row in unknown) == pytest.approx(1)


def test_seen_items_come_only_if_asked_for_and_allowed_ones_keep_their_order(shop, tmp_path):
    [everything] = lists_of(shop.model.recommend(["u3"], top=1000, include_seen=True))
    allowed = [*everything[::9], shop.seen[3][0], "no such item"]
    (tmp_path / "bare.txt").write_text("".join(f'"{item}"\n' for item in allowed))
    named = write_csv(pa.table({"stock": range(len(allowed)), "item": allowed}), tmp_path / "stock.csv")
    expected = [item for item in everything if item in allowed and item not in shop.seen[3]]

    assert sorted(everything) == sorted(shop.genre_of)
    for form in (allowed, tmp_path / "bare.txt", named):
        lists = lists_of(shop.model.recommend(["u3", None], top=100, allowed=form))
        assert lists == [expected, by_popularity(shop, set(allowed[:-1]))]
    assert not len(shop.model.recommend(["u3"], allowed=[]))
    with pytest.raises(sl.InputError, match='catalogue lacks "no such item"'):
        shop.model.recommend(["u3"], allowed=["no such item"])


@pytest.mark.parametrize("header", ["", "item\n"])
def test_a_line_of_allowed_items_is_one_item_whatever_it_holds(tmp_path, header):
    titles = ["Toy Story", "Heat", "Up; or Down", "007", 'The "Best" Film']
    if not header:
        titles.insert(0, "Good, the Bad and the Ugly, The")
    log = {"user": [number // 2 for number in range(60)], "item": [*titles, "Other", *"abcd"][:10] * 6}
    model = sl.train(log, user="user", item="item", dim=4, epochs=1, threads=1, quiet=True, publish_anyway=True)

    for first in range(len(titles)):
        (tmp_path / "titles.txt").write_text(header + "\r\n".join([*titles[first:], *titles[:first]]))
        assert sorted(model.recommend([None], allowed=tmp_path / "titles.txt")["item"].to_pylist()) == sorted(titles)


def test_long_histories_are_read_a_few_users_at_a_time(shop, monkeypatch):
    def results():
        validated = sl.train(
            shop.last, user="user", item="item", init_from=shop.run, valid=shop.last, epochs=1, threads=1, quiet=True
        )
        return shop.model.recommend(shop.users), shop.model.evaluate(shop.last), validated.history

    def counted(*arguments):
        counts, found = events_between(*arguments)
        sizes.append(len(found))
        return counts, found

    at_once = results()
    sizes = []
    events_between = reading.events_between
    monkeypatch.setattr(reading, "events_between", counted)
    monkeypatch.setattr(reading, "_MOST_READ_AT_ONCE", 500)
    assert results() == at_once
    assert 400 < max(sizes) < 520


def test_someone_never_seen_is_known_by_their_items_and_a_user_by_stored_values(shop):
    def scores(**columns):
        return shop.model.recommend(columns).select(["item", "score"])

    history = {"item:history": [shop.seen[4]]}
    assert scores(user=["u4"]) == scores(user=["u4"], country=["de"]) == scores(**history, country=["de"])
    assert scores(user=["u4"]) != scores(user=["u4"], country=["jp"])
    assert shop.model.recommend({"item:history": [["no such item"]]})["popular"].to_pylist() == [True] * 10


def test_a_new_item_is_recommended_by_its_features(shop):
    firsts = [items[0] for items in lists_of(shop.model.recommend(shop.users, top=1, allowed=shop.new_items))]

    assert (
        np.mean([shop.genre_of[new] == shop.genre_of[seen[0]] for new, seen in zip(firsts, shop.seen, strict=True)])
        > 0.9
    )


def test_similar_items_are_the_nearest_others(shop, exported, caplog):
    items, vectors = exported
    table = shop.model.similar([items[5], "no such item", items[9]], top=4)

    assert lists_of(table, "similar_to") == [[items[5]] * 4, [items[9]] * 4]
    assert lists_of(table) == [[items[i] for i in np.argsort(-vectors @ vectors[query])[1:5]] for query in (5, 9)]
    assert 'knows nothing of "no such item"' in caplog.text
    printed = list(csv.DictReader(io.StringIO(command("similar", shop.run, items[5], "--top", 4))))
    assert [row["item"] for row in printed] == lists_of(table)[0]
    assert "knows nothing of" in command("similar", shop.run, "no such item", code=2)


@pytest.mark.parametrize("include_seen", [False, True])
def test_eval_scores_the_lists_that_recommend_gives(shop, tmp_path, include_seen):
    log = shop.last.to_pydict()
    log["user"][0] = "nobody"
    log["item"][1] = "no such item"
    log["item"][2] = shop.seen[2][0]
    lists = lists_of(shop.model.recommend(log["user"], top=1000, include_seen=include_seen))
    ordered = by_popularity(shop, shop.genre_of)
    expected = {"examples": 400, "coverage@5": len({item for items in lists for item in items[:5]}) / len(ordered)}
    for prefix, order in (("", lambda items: items), ("popularity_", lambda items: sorted(items, key=ordered.index))):
        ranks = [order(items).index(item) + 1 for items, item in zip(lists, log["item"], strict=True) if item in items]
        expected[f"{prefix}recall@5"] = sum(rank <= 5 for rank in ranks) / 400
        expected[f"{prefix}ndcg@5"] = sum(1 / math.log2(rank + 1) for rank in ranks if rank <= 5) / 400
        expected[f"{prefix}mrr"] = sum(1 / rank for rank in ranks) / 400

    file = write_csv(pa.table(log), tmp_path / "last.csv")
    scores = json.loads(command("eval", shop.run, file, "--json", "--top", 5, *["--include-seen"] * include_seen))
    assert scores == pytest.approx(expected)
    assert scores["recall@5"] > 5 * scores["popularity_recall@5"]
    log["time"] = [time - 3600 for time in log["time"]]  # That of each user's last event in training.
    assert shop.model.evaluate(log, top=5, include_seen=include_seen) == scores
    del log["time"]
    assert shop.model.evaluate(log, top=5, include_seen=include_seen) == scores


def test_an_event_is_ranked_after_the_earlier_ones_of_its_file(shop):
    first, second = shop.seen[0][:2]
    log = {"user": ["new"] * 3, "item": [second, None, first], "time": [1_800_000_002, 1_800_000_003, 1_800_000_001]}
    [after_first] = lists_of(shop.model.recommend({"item:history": [[first]]}, top=1000))
    ranks = [by_popularity(shop, shop.genre_of).index(first) + 1, after_first.index(second) + 1]

    scores = shop.model.evaluate(log)
    assert (scores["examples"], scores["mrr"]) == (2, pytest.approx(np.mean(np.reciprocal(ranks, dtype=float))))


def test_an_event_that_training_had_does_not_see_itself(shop):
    last_trained = shop.last.set_column(1, "item", pa.array([seen[-1] for seen in shop.seen]))
    last_trained = last_trained.set_column(2, "time", pa.array(np.asarray(shop.last["time"]) - 3600))
    countries = [("fr", "de", "jp")[user % 3] for user in range(400)]
    lists = lists_of(shop.model.recommend({"item:history": [seen[:-1] for seen in shop.seen], "country": countries}, 1))

    expected = np.mean([items == seen[-1:] for items, seen in zip(lists, shop.seen, strict=True)])
    assert shop.model.evaluate(last_trained, top=1)["recall@1"] == expected > 0


def test_workers_and_shards_give_the_same_scores(shop):
    assert shop.model.evaluate(shop.last, workers=1, shards=1) == shop.model.evaluate(shop.last)


def test_lists_follow_a_change_to_the_rows(shop):
    model = sl.load(shop.run)
    [[best]] = lists_of(model.recommend(["u0"], top=1))
    table = model.store["item"]
    table.assign(sl.ids([best]), -100 * table.pull(sl.ids([best])))

    assert lists_of(model.recommend(["u0"], top=1)) != [[best]]


@pytest.mark.parametrize(("dtype", "error"), [("float16", 1e-3), ("int8", 1e-2)])
def test_an_export_may_be_smaller(shop, exported, tmp_path, dtype, error):
    command("export", shop.run, "--out", tmp_path / "out", "--dtype", dtype)
    table = pq.read_table(tmp_path / "out/items.parquet")
    scales = np.asarray(table["scale"])[:, None] if dtype == "int8" else 1

    assert table["embedding"].type.value_type == pa.from_numpy_dtype(dtype)
    np.testing.assert_allclose(np.array(table["embedding"].to_pylist()) * scales, exported[1], atol=error)


def test_users_are_encoded_as_training_encodes_them(tmp_path):
    log = events(walks(60, 60, 5), int, int)
    log = log.append_column("device", pa.array(np.asarray(log["user"]) % 2 == 0))
    log = log.append_column("brand", pa.array([f"b{item % 7}" for item in log["item"].to_pylist()]))
    people = {"user": range(60), "town": [f"t{i % 4}" for i in range(60)], "tags": [f"{i % 3}|9" for i in range(60)]}
    towns = {"town": ["t0", "t1", "t2", "t3"], "size": [0.5, 1.5, 20.5, 300.5]}
    joins = [
        f"{write_csv(pa.table(each), tmp_path / f'{key}.csv')}:{key}"
        for key, each in [("user", people), ("town", towns)]
    ]
    options = {"features": "brand,tags,device,size,time:hour", "cross": "device,tags", "multi": "tags", "join": joins}
    model = sl.train(log, user="user", item="item", time="time", dim=16, epochs=1, threads=1, quiet=True, **options)

    later = log[-60:].set_column(2, "time", pa.array([1_700_000_000 + 24 * 3600] * 60))
    scorer = scorer_of(model)
    examples = scorer.schema.encode(Chunk(later.combine_chunks().to_batches()[0], np.arange(60)), str)
    expected = scorer.recommender("").user_tower.vectors(examples)
    assert_same_bits(model.user_vectors(later.select(["user", "time"])), expected)
    assert not np.array_equal(model.user_vectors(later.select(["user"])), expected)


def test_the_catalogue_follows_a_limit_on_the_rows():
    log = events(walks(60, 60, 5), int, int)
    model = sl.train(log, user="user", item="item", max_rows=20, dim=16, epochs=1, threads=1, quiet=True)
    with_rows = {*model.store["item"].ids().tolist(), *model.store["item:history"].ids().tolist()}

    assert set(model.recommend([None], top=100)["item"].to_pylist()) == with_rows < set(log["item"].to_pylist())


def test_numbers_stay_numbers_and_our_columns_make_way_for_the_users():
    log = events(walks(60, 60, 5), int, lambda item: np.uint64(2**64 - 1 - item)).rename_columns(["rank", "score", "t"])
    model = sl.train(log, user="rank", item="score", time="t", dim=16, epochs=1, threads=1, quiet=True)
    table = model.recommend(3, top=100, include_seen=True)

    assert table.column_names == ["rank", "rank_", "score", "score_", "popular"]
    assert sorted(table["score"].to_pylist()) == sorted(set(log["score"].to_pylist()))


def test_inspect_and_the_report_describe_the_catalogue(shop):
    page = (shop.run / "report.html").read_text()

    assert summary(shop.run)["items"] == len(shop.genre_of)
    assert f"of the {len(shop.genre_of)} items" in page
    assert "By the length of the history" in page
    assert "Café, " in page


def test_each_kind_of_model_refuses_what_is_the_others(shop, clicks, tmp_path):
    file = write_csv(pa.table({"customer": ["u1"], "day": [1]}), tmp_path / "users.csv")
    clicker = train(clicks[:500], model="lr", epochs=1, threads=1)

    assert "use recommend" in command("predict", shop.run, file, code=2)
    assert 'no column "user"' in command("recommend", shop.run, file, code=2)
    assert 'no column "user"' in command("eval", shop.run, file, code=2)
    assert "--top" in command("recommend", shop.run, file, "--top", 0, code=2)
    for call in (lambda: clicker.recommend([1]), lambda: clicker.similar([1]), lambda: clicker.evaluate(clicks, top=5)):
        with pytest.raises(sl.InputError, match="two-tower model"):
            call()
    with pytest.raises(sl.InputError, match="give a list"):
        shop.model.recommend("u1")
