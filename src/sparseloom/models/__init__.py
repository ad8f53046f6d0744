"""The built-in models, one short file each.

A model is a function from the features' shapes to a `torch.nn.Module`. The module takes a dict of embedded columns,
each [examples, dim] or for a sequence [examples, length, dim], and returns one output a label: a logit for a binary
label, a value for regression.
"""
