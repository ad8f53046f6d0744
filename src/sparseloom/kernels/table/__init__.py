"""A table's memory: its hash index, and reading, updating, evicting and saving its rows."""
