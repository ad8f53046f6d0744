"""`sparseloom demo`."""

import tempfile
from contextlib import ExitStack
from typing import Annotated

import typer

_TRAIN_ROWS, _TEST_ROWS = 400_000, 50_000


def demo(
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Keep the log and the model in this folder.")] = None,
) -> None:
    """Train and score a model on a generated click log."""
    from sparseloom.api import train
    from sparseloom.data.synthetic import write_click_log
    from sparseloom.fs.files import local_path
    from sparseloom.runtime.metrics import auc_of

    with ExitStack() as stack:
        folder = local_path(out or stack.enter_context(tempfile.TemporaryDirectory(prefix="sparseloom-demo-")))
        clicks, truth = write_click_log(folder, _TRAIN_ROWS, _TEST_ROWS)
        print(f"Generated a click log in {folder}: {_TRAIN_ROWS:,} rows to train on and {_TEST_ROWS:,} to test.")
        print(f"$ sparseloom train {folder / 'train.csv'} --out {folder / 'model'}", flush=True)
        model = train(folder / "train.csv", out=folder / "model")
        print(f"$ sparseloom eval {folder / 'model'} {folder / 'test.csv'}")
        print(f"AUC of the model   {model.evaluate(folder / 'test.csv')['auc']:.4f}")
        print(f"Best possible AUC  {auc_of(truth, clicks):.4f}  (of the generator's own click probabilities)")
        print(
            f"The report is {folder / 'model/report.html'}."
            if out
            else "To keep it all and see its report, give --out."
        )
