"""Public files, as they were published."""

import numpy as np
import pytest
from support import train

from sparseloom.inference.model import scorer_of

SAMPLES = {
    "avazu.csv": ("text separated by commas", 1000, {}),
    "criteo-libffm.txt": ("libffm", 200, {}),
    "criteo-pandas.txt": ("text separated by commas", 200, {}),
    "criteo.tfrecords": ("TFRecord", 160, {}),
    "mushroom-libsvm.txt": ("libsvm", 1611, {}),
    "taobao.csv": ("text separated by commas", 100, {"multi": "click_sequence", "separator": "^"}),
    "taobao.parquet": ("Parquet", 100, {}),
    "weights-and-tags.vw": ("Vowpal Wabbit", 1000, {}),
}
ADULT = (
    "age,workclass,fnlwgt,education,education_num,marital_status,occupation,relationship,race,sex,capital_gain,"
    "capital_loss,hours_per_week,native_country,income"
)


@pytest.mark.parametrize("name", SAMPLES)
def test_every_sample_trains_and_predicts(name, real_data, capsys):
    path, (kind, rows, options) = real_data / "formats" / name, SAMPLES[name]
    model = train(path, epochs=2, quiet=False, **options)
    assert f"format      {kind}" in capsys.readouterr().err
    predictions, scores = model.predict(path), model.evaluate(path)
    assert predictions.shape == (rows,)
    assert np.isfinite(predictions).all()
    assert scores["auc"] > 0.75 if "auc" in scores else scores["rmse"] < 0.9 * scorer_of(model).schema.labels[0].scale


def test_adult(real_data):
    numeric = "age,fnlwgt,education_num,capital_gain,capital_loss,hours_per_week"
    options = {"columns": ADULT, "label": "income", "positive": ">50K", "numeric": numeric}
    scores = train(real_data / "adult/adult.data", **options).evaluate(real_data / "adult/adult.test")
    assert scores["examples"] == 16281
    assert scores["auc"] >= 0.90


def test_movielens_with_its_genres(real_data):
    folder = real_data / "movielens"
    model = train(folder / "ratings-train.csv", join=f"{folder}/movies.csv:movieId", multi="genres", ignore="timestamp")
    assert len(model.store["genres"]) == 20
    assert model.evaluate(folder / "ratings-test.csv")["rmse"] <= 0.86
