"""TensorNet's checkpoints to and from ours, without TensorFlow."""
