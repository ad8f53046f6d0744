# A process mustn't import both TensorFlow and PyTorch, so test_keras.py runs these in another.
collect_ignore = ["on_keras"]
