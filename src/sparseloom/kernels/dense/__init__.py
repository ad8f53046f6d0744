"""The dense parts of `lr`, `fm` and `deepfm`, forwards and backwards."""
