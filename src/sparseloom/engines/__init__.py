"""Training on workers and shards.

The `driver` runs the same loop as one process does, with workers taking its steps. An `Engine` only starts processes
and says when one has ended. Each process is a `node` that reports to the driver's `Control`, so every engine has the
same supervision and the same recovery: start them all again from the last checkpoint.
"""
