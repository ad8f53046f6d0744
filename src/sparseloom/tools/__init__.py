"""Offline work on checkpoints. Each tool takes the ids one hash range at a time, so tables needn't fit in memory."""
