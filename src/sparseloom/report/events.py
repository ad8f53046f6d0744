"""A run's figures as a list of events. They come from its record, so a crash or a rollback never doubles one."""

from collections import Counter
from typing import Any

from sparseloom.errors import writing
from sparseloom.fs.files import local_path
from sparseloom.training.state import RunState

Event = dict[str, Any]


def events(record: RunState) -> list[Event]:
    position = record.position
    validations = [*position.validations, *filter(None, [position.final])]
    found: list[Event] = [{"kind": "train", "step": step, "loss": loss} for step, loss in position.losses]
    found += [{"kind": "validation", "step": each.step, "loss": each.loss, **each.scores} for each in validations]
    found += [
        {"kind": "day", "step": day.last_step, "day": day.day, "skipped": day.skipped, **day.scores}
        | {"rows": day.rows, "evicted": day.evicted, "table_rows": day.table_rows}
        for day in record.days
    ]
    return sorted(found, key=lambda each: each["step"])


class TensorBoardWriter:
    def __init__(self, folder: str, record: RunState, step: int) -> None:
        """TensorBoard is told to forget what an earlier process wrote beyond `step`."""
        from tensorboardX import SummaryWriter

        with writing(f"TensorBoard's events to {folder}"):
            self._writer = SummaryWriter(str(local_path(folder).absolute()), purge_step=step + 1, flush_secs=10)
        self._written = Counter(each["kind"] for each in events(record))

    def update(self, record: RunState) -> None:
        counts = Counter[str]()
        for event in events(record):
            counts[event["kind"]] += 1
            if counts[event["kind"]] > self._written[event["kind"]]:
                for name, value in event.items():
                    if name != "step" and type(value) in (int, float):
                        self._writer.add_scalar(f"{event['kind']}/{name}", value, event["step"])
        self._written = counts

    def close(self) -> None:
        self._writer.close()
