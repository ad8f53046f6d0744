"""Files and frames to batches.

`formats` opens a file as an `Input`, which gives Arrow batches, and a `Source` joins inputs into one run of numbered
rows. A `Schema` encodes rows as `Examples`, and a feed deals those out in the `Order` of training.
"""
