"""Wide&Deep with TensorNet's API, on the day folders that tensornet_data.py writes. Run it again to resume.

python examples/tensornet_wide_deep.py data runs/wide-deep
mpirun -np 2 python examples/tensornet_wide_deep.py data runs/wide-deep
"""

import keras
from tensornet_days import main, mlp

import sparseloom.tensornet as tn


def wide_deep(wide, deep):
    both = keras.layers.concatenate([mlp(deep), *wide])
    both = tn.layers.TNBatchNormalization(synchronized=True, sync_freq=4)(both)
    return keras.layers.Dense(1, activation="sigmoid", kernel_initializer="zeros", name="prediction")(both)


if __name__ == "__main__":
    main(wide_deep)
