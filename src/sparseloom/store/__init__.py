"""Embedding tables and dense parameters, with their optimizers.

A push goes through these files, and a pull through all but the last:

    store           `Store`, `Table` and `DenseParameter` check what users pass
    lookup          `Lookup` finds a batch's distinct ids, pools their rows and adds up their gradients
    unique_ids      `UniqueIds` and `SparseGradients` are what a backend is asked with
    backend         `RowReader` reads rows, and `Backend` also changes and saves them
    local           the backend of this process, over `table_memory`; `remote.backend` has that of shards
    optimizer_step  runs a rule of `optimizers` on each row
"""
