"""How TensorNet's API is built on a store. The modules one level up have TensorNet's own names.

In a training step, a layer of `embedding` turns its features into `bags` and has its table (`tables`) pool their rows.
The optimizer then hands all gradients to `step`, which pushes them to the model's store (`model_store`) and assigns
the new dense weights (`dense_weights`) to their variables. Both calls leave the graph through `graph.call`.
"""
