"""A run's figures as a list of events. They come from its state, so a crash or a rollback never doubles one."""

from typing import Any

from sparseloom.training.state import Day, Refit, RunState, Validation

Event = dict[str, Any]
"""A line of metrics.jsonl, such as `{"kind": "train", "step": 64, "loss": 0.52}`."""


def events_of(state: RunState) -> list[Event]:
    """Return the run's training losses, validations, refit and days, in the order of their steps."""
    events = [training_event(step, loss) for step, loss in state.position.losses]
    events += map(validation_event, state.position.all_validations)
    if state.position.refit:
        events.append(refit_event(state.position.refit))
    events += map(day_event, state.days)
    return sorted(events, key=lambda event: event["step"])


def training_event(step: int, loss: float) -> Event:
    return {"kind": "train", "step": step, "loss": loss}


def validation_event(validation: Validation) -> Event:
    return {"kind": "validation", "step": validation.step, "loss": validation.loss, **validation.scores}


def refit_event(refit: Refit) -> Event:
    return {"kind": "refit", "step": refit.first_step, "last_step": refit.last_step}


def day_event(day: Day) -> Event:
    sizes = {"rows": day.rows, "evicted": day.evicted, "table_rows": day.table_rows}
    return {"kind": "day", "step": day.last_step, "day": day.day, "skipped": day.skipped, **day.scores, **sizes}


def events_since(earlier: RunState, latest: RunState) -> list[Event]:
    """Return the events that a run has had since it was in an earlier state."""
    known = set(map(key_of, events_of(earlier)))
    return [event for event in events_of(latest) if key_of(event) not in known]


def key_of(event: Event) -> tuple[str, int, str | None]:
    """Return what tells an event from all others. A skipped day has the step of the day before."""
    return event["kind"], event["step"], event.get("day")
