"""Tables and dense parameters with their optimizers.

`Store`, `Table` and `DenseParameter` check what users pass and turn it into `Keys`. A `Backend` holds the rows.
"""
