"""The two-tower model of retrieval, computed by the kernels of `kernels.dense.two_tower`."""
