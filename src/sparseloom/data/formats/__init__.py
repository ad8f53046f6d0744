"""One `Reader` for each file format. `detect` chooses it by a file's content."""
