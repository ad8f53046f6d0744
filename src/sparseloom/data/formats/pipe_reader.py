"""A pipe in the place of a file."""

import pyarrow as pa

from sparseloom.data.formats.file_reader import FileReader
from sparseloom.data.formats.options import Options
from sparseloom.data.pipes import Pipe, PipeFile


class PipeReader(FileReader):
    """Reads a pipe in this process. Its bytes can't change, so there is nothing to verify."""

    def __init__(self, pipe: Pipe, options: Options) -> None:
        self.name = pipe.name
        self.size = 0 if pipe.is_stream else pipe.size()
        self._pipe = pipe
        self._options = options
        self._digest = None
        with self._open() as file:
            self._read_start(file)

    @property
    def can_be_read_again(self) -> bool:
        return self._pipe.can_be_read_again

    @property
    def _seeks_cheaply(self) -> bool:
        return not self._pipe.is_stream

    def verify(self) -> None:
        pass

    def _verify_what_was_read(self) -> None:
        pass

    def _open(self) -> pa.NativeFile:
        return self._open_as_it_is_now()

    def _open_as_it_is_now(self) -> pa.NativeFile:
        return pa.PythonFile(PipeFile(self._pipe), "r")
