"""`FormatReader`: the `Reader` of one file format, which can also tell that format's files from others."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

from sparseloom.data.formats.base import Reader
from sparseloom.data.formats.file_reader import FileReader
from sparseloom.data.formats.options import Options

SNIFFED_LINES = 32
_SNIFFED_WIDTH = 400


@dataclass(frozen=True)
class FileHead:
    """The beginning of a file, by which its format is told."""

    start: bytes
    """Its first few thousand bytes, without their compression."""
    text: str = ""
    """Its first whole lines, unless it is binary."""

    @cached_property
    def sniffed_lines(self) -> list[str]:
        """The first lines that are neither blank nor comments, trimmed and cut short."""
        lines = self.text.split("\n", 4 * SNIFFED_LINES)[:-1]
        lines = [line.strip()[:_SNIFFED_WIDTH] for line in lines]
        lines = [line for line in lines if line and not line.startswith(("#", "//", "```"))]
        return lines[:SNIFFED_LINES]


class FormatReader(Reader):
    """The reader of a file in one format. `detect.READERS` lists the subclasses.

    This is a whole format, in which a line `#words` is followed by a word on each line:

        class WordsReader(FormatReader):
            format = "a list of words"

            @classmethod
            def recognizes(cls, head, options):
                return head.text.startswith("#words")

            def __init__(self, file, options, head):
                super().__init__(file, options, head)
                self.stored_columns = ["word"]

            def _read(self, columns):
                words = b"".join(self._file.lines(1 << 20)).decode().split()[1:]
                yield pa.record_batch({"word": words})
    """

    is_binary = False
    """Whether the format is told by `FileHead.start`, and not by its text. It is then asked only of a binary start."""

    def __init__(self, file: FileReader, options: Options, head: FileHead) -> None:
        super().__init__(file.name)
        self._file = file
        self._options = options
        if not self.is_binary:
            self.legacy_encoding = file.legacy_encoding

    @classmethod
    @abstractmethod
    def recognizes(cls, head: FileHead, options: Options) -> bool:
        """Tell whether a file that begins so has this format."""

    @property
    def file(self) -> FileReader:
        return self._file

    def digest(self) -> str:
        return self._file.digest()
