"""A model as functions of arrays: its outputs, gradients, losses and metrics."""
