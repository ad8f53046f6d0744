"""TensorNet's checkpoints to and from ours, without TensorFlow.

TensorNet saves a folder for each day, and a file that names the last:

    _checkpoint                             {"dt": "2026-01-01"}                   layout
    2026-01-01/
      sparse_table/NAME/rank_R/block_B.gz   rows, as text or binary                sparse
      dense_table/N/R                       rank R's part of the dense weights     dense
      bn_table/N                            a normalization layer's totals         norms
      tf_checkpoint.index, .data-*          TensorFlow's variables, with names     bundle

`importing` and `exporting` are the two commands. A *kind* is the name of one of TensorNet's optimizers: "adagrad",
"adam" or "ftrl".
"""
