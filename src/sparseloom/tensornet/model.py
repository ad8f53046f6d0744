"""`tn.model`."""

from sparseloom.tensornet.keras_model import Model
from sparseloom.tensornet.pcgrad import PCGradModel
from sparseloom.tensornet.saving import read_last_train_dt

__all__ = ["Model", "PCGradModel", "read_last_train_dt"]
