"""The rows of one TensorNet table, in any of the layouts that its releases have written."""

from collections.abc import Iterator

from sparseloom.checkpoint.damage import damaged
from sparseloom.checkpoint.row_files import Rows
from sparseloom.fs.files import Location
from sparseloom.tools.tensornet import binary_blocks, layout
from sparseloom.tools.tensornet.binary_blocks import BinaryFormat
from sparseloom.tools.tensornet.block import read_header
from sparseloom.tools.tensornet.layout import Block
from sparseloom.tools.tensornet.text_blocks import TextFormat


class SavedTable:
    """A table that TensorNet has saved, with the layout, dim and optimizer that its files show.

    Args:
        folder: The table's, with a subfolder for each rank.
        given_kind: The optimizer to assume for binary files, which don't name one. None tries to tell it.
    """

    def __init__(self, folder: Location, given_kind: str | None) -> None:
        self.folder = folder
        blocks = layout.blocks(folder)
        self.ranks = blocks[-1].rank + 1
        self._headers = {block: read_header(block.path) for block in blocks}
        # TensorNet's resizing tool labels every empty block as dim 8, so only the others are believed.
        self._filled = {block: header for block, header in self._headers.items() if not header.is_empty}

        first_block = next(iter(self._filled), blocks[0])
        first = self._headers[first_block]
        for block, header in self._filled.items():
            if not header.matches(first):
                raise damaged(block.path, f"has another format, optimizer or dim than {first_block.path}")
        if not first.dim:
            raise damaged(folder, "has only empty files")

        self.dim = first.dim
        self._format: BinaryFormat | TextFormat
        if first.is_binary:
            self._format = binary_blocks.recognise(list(self._filled), self.dim, given_kind, first_block.path)
        else:
            self._format = TextFormat(first.kind or "adagrad", self.dim, self._filled)
        self.kind = self._format.kind

    def read(self) -> Iterator[tuple[Block, Rows]]:
        """Yield all the rows, some at a time, with the block that they are from."""
        has_spare_newline = {}
        for block, header in self._headers.items():
            with layout.unzipped(block.path) as file:
                file.read(header.size)
                has_spare_newline[block] = yield from self._format.read(block, file)

        # TensorNet ends each block with a spare newline, and its tools don't. A mixture means that rows are lost.
        without = [block for block in self._headers if not has_spare_newline[block]]
        if without and any(has_spare_newline[block] for block in self._filled):
            raise damaged(without[0].path, "is cut off after a row")
