"""Asking a model why: its columns' importance and contributions, its scores by segment, and how it compares."""
