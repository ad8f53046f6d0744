"""Answering requests with a trained model, over HTTP."""
