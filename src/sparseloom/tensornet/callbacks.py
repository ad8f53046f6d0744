"""`tn.callbacks`."""

from typing import Any

import keras

from sparseloom import notices
from sparseloom.errors import InputError
from sparseloom.fs import files
from sparseloom.fs.files import Uri
from sparseloom.store.settings import check_float
from sparseloom.tensornet._impl import ranks, saving
from sparseloom.tensornet._impl.model_state import ModelState
from sparseloom.tensornet._impl.table_files import check_mode
from sparseloom.tensornet.model import Model
from sparseloom.tools.tensornet.layout import checked_day

__all__ = ["PsWeightCheckpoint"]


class PsWeightCheckpoint(keras.callbacks.Callback):  # type: ignore[misc]
    """Loads `checkpoint_dir` into a model that has loaded or saved nothing yet. After `fit`: one decay, and any save.

    If nothing has been saved there, `fit` says so and starts afresh, and it is an error to evaluate or predict with an
    untrained model. `overwrite` is that of `save_weights`, and is checked before training.
    """

    def __init__(
        self,
        checkpoint_dir: Uri,
        checkpoint_save: Uri | None = None,
        need_save_model: bool = False,
        dt: str | None = None,
        delta_days: float = 0,
        save_mode: str = "txt",
        model_path_incl_dt: bool = False,
        need_load_model: bool = True,
        load_mode: str | None = None,
        *,
        overwrite: bool | None = None,
    ) -> None:
        super().__init__()
        self.checkpoint_dir, self.checkpoint_save = checkpoint_dir, checkpoint_save or checkpoint_dir
        self.need_load_model, self.need_save_model = need_load_model, need_save_model
        self.save_mode, self.load_mode = save_mode, load_mode or save_mode
        self.dt, self.delta_days, self.model_path_incl_dt = dt, delta_days, model_path_incl_dt
        self.overwrite = overwrite
        self._fitting = False
        # Now, rather than when a day's training is over.
        checked_day(dt)
        check_float("delta_days", delta_days, below=1e6)
        check_mode(self.save_mode)
        check_mode(self.load_mode)

    def load_model(self) -> None:
        if not isinstance(self.model, Model):
            raise InputError(f"PsWeightCheckpoint needs a tn.model.Model, not {type(self.model).__name__}.")
        if not self.need_load_model or self.model.is_loaded_from_checkpoint:
            return
        root, trained = files.locate(self.checkpoint_dir), self.model._has_trained
        if self.model_path_incl_dt or not (self._fitting or trained) or saving.find(root, include_dt=False):
            self.model.load_weights(root, include_dt=self.model_path_incl_dt, mode=self.load_mode)
        elif not trained and ranks.current().rank == 0:
            notices.note(f"{root} holds no checkpoint, so training starts from new weights.")

    def on_train_begin(self, logs: Any = None) -> None:
        self._fitting = True
        self.load_model()
        if self.need_save_model:
            root = files.locate(self.checkpoint_save)
            saving.check_place(ModelState.of(self.model), root, checked_day(self.dt), self.overwrite)

    def on_train_end(self, logs: Any = None) -> None:
        self._fitting = False
        self.model.show_decay(self.delta_days)
        if self.need_save_model:
            self.model.save_weights(self.checkpoint_save, self.overwrite, dt=self.dt, mode=self.save_mode)

    def on_test_begin(self, logs: Any = None) -> None:
        if not self._fitting:
            self.load_model()

    def on_test_end(self, logs: Any = None) -> None:
        if not self._fitting:
            ranks.current().barrier()

    on_predict_begin, on_predict_end = on_test_begin, on_test_end
