"""`sparseloom demo`."""

import tempfile
from pathlib import Path
from typing import Annotated

from sparseloom.cli.options import option

_TRAIN_ROWS = 400_000
_TEST_ROWS = 50_000


def demo(out: Annotated[str | None, option("DIR", "Keep the log and the model in this folder.")] = None) -> None:
    """Train and score a model on a generated click log."""
    from sparseloom.fs.files import local_path

    if out:
        folder = local_path(out)
        _run_in(folder)
        print(f"The report is {folder / 'model/report.html'}.")
    else:
        with tempfile.TemporaryDirectory(prefix="sparseloom-demo-") as temporary:
            _run_in(Path(temporary))
        print("To keep it all and see its report, give --out.")


def _run_in(folder: Path) -> None:
    from sparseloom.api import train
    from sparseloom.data.synthetic import write_click_log
    from sparseloom.runtime.metrics import auc_of

    clicks, true_probabilities = write_click_log(folder, _TRAIN_ROWS, _TEST_ROWS)
    print(f"Generated a click log in {folder}: {_TRAIN_ROWS:,} rows to train on and {_TEST_ROWS:,} to test.")

    print(f"$ sparseloom train {folder / 'train.csv'} --out {folder / 'model'}", flush=True)
    model = train(folder / "train.csv", out=folder / "model")

    print(f"$ sparseloom eval {folder / 'model'} {folder / 'test.csv'}")
    print(f"AUC of the model   {model.evaluate(folder / 'test.csv')['auc']:.4f}")
    print(f"Best possible AUC  {auc_of(true_probabilities, clicks):.4f}  (of the generator's own click probabilities)")
