"""How TensorNet's API is built on a store. The modules one level up have TensorNet's own names."""
