"""Optimizers for tables and dense parameters. Only the rows that a step touches change.

In the formulas, w is a row and g the sum of its gradients in the step.
"""

from sparseloom.store.optimizers import SGD, Adagrad, Adam, Ftrl

__all__ = ["SGD", "Adagrad", "Adam", "Ftrl"]
