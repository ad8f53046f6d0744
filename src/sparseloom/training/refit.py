"""`--refit`: once validation has found how long to train, begin again and train that long on every example.

A run's steps go on counting, so that no checkpoint or event of the refit has the number of one of the first fit. With
a tenth held out, and 90 steps in an epoch of the first fit:

    steps   1 to 450    the first fit, which was best at step 270. That model is published
    steps 451 to 750    the refit: three epochs of 100 steps, from the first weights. It is published at step 750
"""

from sparseloom.arrays import ceil_div
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.config import schedules
from sparseloom.config.job import Job
from sparseloom.errors import InputError
from sparseloom.fs.files import Location
from sparseloom.store import checkpointing
from sparseloom.store.backend import Backend
from sparseloom.training.state import Refit, TrainerState

FIRST_CHECKPOINT = 0
"""The step of the checkpoint that --init-from writes. The run keeps it until its refit has begun."""


def check(job: Job, has_valid: bool) -> None:
    """Refuse a --refit that can't work, before any data is read."""
    if not job.refit:
        return
    if job.days:
        raise InputError("With --days no row is held out, so there is nothing to --refit on. Leave that out.")
    if has_valid:
        raise InputError(
            "--refit adds the rows that --holdout keeps back, and those of --valid are never trained on. Give them as "
            "part of the data, or leave --refit out."
        )


def check_can_begin(job: Job, position: TrainerState, folder: CheckpointDirectory) -> None:
    """Refuse to add a refit to a run that no longer has the weights that it began with."""
    needs_first_checkpoint = job.refit and job.init_from and position.refit is None
    if needs_first_checkpoint and folder.head().find(FIRST_CHECKPOINT) is None:
        raise InputError(
            f"{folder.path} no longer keeps the weights that it took from {job.init_from}, which --refit would begin "
            "with. Train again with --refit and another --out."
        )


def after(position: TrainerState, step: int, *, first_fit_steps_per_epoch: int, steps_per_epoch: int) -> Refit:
    """Return the refit that follows a first fit which ended at `step`. It has as many epochs as were best."""
    best = position.chosen or min(position.all_validations, key=lambda validation: validation.cost)
    return Refit(
        first_step=step,
        last_step=step + ceil_div(best.step * steps_per_epoch, first_fit_steps_per_epoch),
        steps_per_epoch=steps_per_epoch,
        first_fit_steps_per_epoch=first_fit_steps_per_epoch,
    )


def job_in_force(job: Job, position: TrainerState) -> Job:
    """Return the job that the next step goes by. Once a refit has begun, that has the refit's schedules."""
    refit = position.refit
    if refit is None:
        return job
    return schedules.restarted(job, refit.first_step, refit.first_fit_steps_per_epoch, refit.steps_per_epoch)


def reset_to_untrained(backend: Backend, untrained: Backend) -> None:
    """Empty the tables, and give the dense parameters their first values and optimizer state."""
    for name in untrained.specs:
        backend.replace(name, untrained.export(name))


def reset_to_first_checkpoint(backend: Backend, folder: CheckpointDirectory) -> None:
    """Put back the rows that --init-from gave. Unlike a restore, this keeps the step and undoes no checkpoint."""
    step = backend.step

    def load(manifest: Manifest, path: Location) -> None:
        backend.restore(manifest, path, checkpointing.specs_of(manifest, path))

    folder.read(FIRST_CHECKPOINT, load)
    backend.set_clock(backend.seed, step)
