"""Training on workers and shards.

The `driver` runs the same `Trainer` as one process does, with a `runner.DistributedRunner` that has workers take its
steps. An `Engine` only starts processes and says when one has ended. Each runs `process.run`, as a shard or as a
`worker`, and reports to the driver's `Coordinator`. So every engine has the same supervision and the same recovery:
start them all again from the last checkpoint.
"""
