"""Files and frames to batches.

An `Input` gives Arrow batches whatever its format, and a `Source` joins inputs into one run of numbered rows. A
`Schema` encodes rows as `Examples`, and a feed deals those out in the `Order` of training.
"""
