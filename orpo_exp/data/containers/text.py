"""Text files as people save them: gzipped or not, in several encodings, with any line ends."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from orpo_exp.data.rows import MAX_ROW_CHARS, Row, Table, too_large
from orpo_exp.errors import OrpoError, first_line

_MARKS = (  # UTF-32's mark begins with UTF-16's, so it comes first.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)
_BLOCK = 1 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")  # How "surrogateescape" spells a bad byte.
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has accents here and there. Long runs of them are another script's code page.
_NOT_WESTERN = re.compile("[\udc81\udc8d\udc8f\udc90\udc9d]|[\udca1-\udcff]{4}")


@contextmanager
def open_bytes(path: Path, name: str) -> Iterator[Any]:
    """The file's content, unzipped if it is gzipped, whatever its name says."""
    try:
        with path.open("rb") as raw:
            zipped = raw.peek(2)[:2] == b"\x1f\x8b"
            yield gzip.GzipFile(fileobj=raw) if zipped else raw
    except (OSError, EOFError, zlib.error) as error:
        raise OrpoError(
            f"Can't read {name}: {first_line(error)}. Check that the file is whole and readable."
        ) from error


def first_bytes(path: Path, name: str) -> bytes:
    with open_bytes(path, name) as stream:
        return stream.read(4096)


class TextFile:
    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        self.path, self.name = path, name
        self.notes: list[str] = []
        self.encoding = encoding or self._find_encoding()

    def blocks(self) -> Iterator[str]:
        with self._checked() as stream:
            yield stream.read(_BLOCK).removeprefix("\ufeff")
            yield from iter(lambda: stream.read(_BLOCK), "")

    def lines(self) -> Iterator[str]:
        with self._checked() as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARS + 2), ""), 1):
                if len(line) > MAX_ROW_CHARS + 1:
                    raise too_large(self.name, f"line {number}")
                yield line.removeprefix("\ufeff")  # Files that were joined keep their marks.

    @contextmanager
    def _open(self, encoding: str, errors: str) -> Iterator[IO[str]]:
        with open_bytes(self.path, self.name) as raw:
            yield io.TextIOWrapper(raw, encoding=encoding, errors=errors, newline=None)

    @contextmanager
    def _checked(self) -> Iterator[IO[str]]:
        try:
            with self._open(self.encoding, "strict") as stream:
                yield stream
        except UnicodeError as error:
            line = self._line_of(re.compile("\ufffd"), self.encoding, "replace")
            raise self._wrong_encoding(line, f"is not valid {self.encoding}") from error

    def _find_encoding(self) -> str:
        start = first_bytes(self.path, self.name)
        for marks, encoding in _MARKS:
            if start.startswith(marks):
                return encoding
        for encoding, high_bytes in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
            if high_bytes.count(0) > len(start) // 8 and high_bytes.count(0) > start.count(0) * 0.9:
                return encoding
        good, bad, foreign = 0, 0, False
        with self._open("utf-8", "surrogateescape") as stream:
            for block in iter(lambda: stream.read(_BLOCK), ""):
                good += len(_DECODED.findall(block))
                if found := len(_UNDECODED.findall(block)):
                    bad += found
                    foreign = foreign or _NOT_WESTERN.search(block) is not None
        if not bad:
            return "utf-8"
        line = self._line_of(_UNDECODED, "utf-8", "surrogateescape")
        if foreign:
            raise self._wrong_encoding(line, "is neither UTF-8 nor Windows-1252")
        if good * 20 > bad:  # Windows-1252 is valid UTF-8 only by rare accident.
            raise self._wrong_encoding(line, "is not UTF-8, though other parts of the file are")
        self.notes.append(f"line {line} is not UTF-8, so the file was read as Windows-1252")
        return "cp1252"

    def _line_of(self, pattern: re.Pattern[str], encoding: str, errors: str) -> int:
        line = 1
        with self._open(encoding, errors) as stream:
            for block in iter(lambda: stream.read(_BLOCK), ""):
                if found := pattern.search(block):
                    return line + block.count("\n", 0, found.start())
                line += block.count("\n")
        return line

    def _wrong_encoding(self, line: int, fault: str) -> OrpoError:
        return OrpoError(
            f"{self.name}, line {line}: the text {fault}. Save the file as UTF-8, or name its "
            "encoding, such as data.encoding=cp1251, gbk or shift_jis."
        )


def lines_table(file: TextFile) -> Table:
    """Plain text: each line that isn't blank is one text."""

    def rows() -> Iterator[Row]:
        for number, line in enumerate(file.lines(), 1):
            if line.strip():
                yield Row(f"line {number}", {"text": line.removesuffix("\n")})

    return Table(file.name, rows, file.notes)
