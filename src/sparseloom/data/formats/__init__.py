"""One `Reader` for each file format. `detect` chooses it by a file's content.

A file's way through the package: `FileReader` gives its bytes or lines, the format's `Reader` turns them into Arrow
batches, and `Source` numbers those as `Chunk`s.
"""
