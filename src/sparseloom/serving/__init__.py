"""Answering requests with a trained model, and exporting one for serving without Sparseloom."""
