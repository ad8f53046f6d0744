"""Records that arrive in any order, kept on disk to be read back by the hash range of an id."""

import tempfile

import numpy as np

from sparseloom.arrays import Array, Ints
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import writing
from sparseloom.store.share import Share, owners

FINEST = 4096


class Spill:
    """Each lot is sorted by range and appended to one nameless file, so a range is one read from each lot."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lots: list[Ints] = []
        self._kind = np.dtype([])
        self.size = self.count = 0

    def add(self, *arrays: Array) -> None:
        """The first has the ids."""
        self._kind = np.dtype([(str(n), array.dtype, array.shape[1:]) for n, array in enumerate(arrays)])
        homes = owners(arrays[0], FINEST)
        order, records = np.argsort(homes, kind="stable"), np.empty(len(homes), self._kind)
        for n, array in enumerate(arrays):
            records[str(n)] = array[order]
        with writing(f"a temporary file to {tempfile.gettempdir()} (TMPDIR)"):
            self._file.write(records.view(np.uint8).data)
            self._file.flush()
        self._lots.append(self.size + self._kind.itemsize * np.searchsorted(homes[order], np.arange(FINEST + 1)))
        self.size, self.count = self.size + records.nbytes, self.count + len(records)

    def read(self, share: Share) -> list[Array]:
        """`share.of` divides `FINEST`. Something must have been added, if only empty arrays."""
        width = FINEST // share.of
        spans = [(lot[share.number * width], lot[(share.number + 1) * width]) for lot in self._lots]
        data, at = np.empty(sum(stop - start for start, stop in spans), np.uint8), 0
        for start, stop in spans:
            self._file.seek(start)
            at += self._file.readinto(data[at : at + stop - start].data)
        return [data.view(self._kind)[name] for name in self._kind.names or ()]

    def rows(self, share: Share) -> Rows:
        return Rows(*self.read(share))

    def close(self) -> None:
        self._file.close()
