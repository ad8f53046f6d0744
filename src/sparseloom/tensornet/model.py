"""`tn.model`."""

from sparseloom.tensornet._impl.keras_model import Model
from sparseloom.tensornet._impl.pcgrad import PCGradModel
from sparseloom.tensornet._impl.saving import read_last_train_dt

__all__ = ["Model", "PCGradModel", "read_last_train_dt"]
