"""Optimizers for tables and dense parameters. Only the rows that a step touches change.

In the formulas, w is a row and g the sum of its gradients in the step.
"""

from sparseloom.store.optimizers.adagrad import Adagrad
from sparseloom.store.optimizers.adam import Adam
from sparseloom.store.optimizers.ftrl import Ftrl
from sparseloom.store.optimizers.sgd import SGD

__all__ = ["SGD", "Adagrad", "Adam", "Ftrl"]
