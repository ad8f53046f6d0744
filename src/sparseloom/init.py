"""How a table's new rows start. A new row is a function of the store's seed, the table's name and the id alone."""

from sparseloom.store.initializers import Constant, Normal, Uniform

__all__ = ["Constant", "Normal", "Uniform"]
