"""DeepFM with TensorNet's API, on the day folders that tensornet_data.py writes. Run it again to resume.

python examples/tensornet_deepfm.py data runs/deepfm
mpirun -np 2 python examples/tensornet_deepfm.py data runs/deepfm
"""

import keras
from keras import ops
from tensornet_days import main, mlp


def deepfm(wide, deep):
    vectors = ops.stack(deep, axis=1)[:, :, :8]  # Without the counts that --cvm adds.
    square_of_sum = ops.square(ops.sum(vectors, axis=1))
    sum_of_squares = ops.sum(ops.square(vectors), axis=1)
    pairs = 0.5 * ops.sum(square_of_sum - sum_of_squares, axis=1, keepdims=True)
    everything = keras.layers.concatenate([*wide, pairs, mlp(deep)])
    return keras.layers.Dense(1, activation="sigmoid", name="prediction")(everything)


if __name__ == "__main__":
    main(deepfm)
