"""Histories from the log itself: the events are sorted by user and time, and each example looks its own up.

`history` is the stored transform. `recording` adds a log to it, by way of `sorting`, and `reading` searches the result.
"""
