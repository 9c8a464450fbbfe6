"""Text files as people save them: gzipped or not, in several encodings, with any line ends."""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import charset_normalizer
from fsspec.compression import compr

from orpo_exp.data.rows import MAX_ROW_CHARS, Row, Table, too_large
from orpo_exp.errors import OrpoError, first_line

_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_OTHERS = ["utf_16", "utf_32", "cp1252"]  # Given more, the library takes Western text for Polish.
# Almost any bytes are valid Windows-1252, so the library can accept another script among English
# words, or UTF-8 with one damaged byte. These are their marks, and we refuse rather than guess.
_NOT_WESTERN = re.compile(rb"[\xa1-\xff]{4}|[\xc2\xc3][\xa0-\xbf]|\xe2\x80[\x80-\xbf]")
_MOST_MESS = 0.6  # The library's own limit refuses short texts with many accents.
_BLOCK = 1 << 20
_SAMPLE_BYTES = 4096


@contextmanager
def open_bytes(path: Path, name: str) -> Iterator[Any]:
    """The file's content. Browsers unzip a download and keep its name, so the name isn't asked."""
    try:
        with path.open("rb") as raw:
            yield compr["gzip" if raw.peek(2)[:2] == b"\x1f\x8b" else None](raw, mode="rb")
    except (OSError, EOFError, zlib.error) as error:
        raise OrpoError(
            f"Can't read {name}: {first_line(error)}. Check that the file is whole and readable."
        ) from error


def first_bytes(path: Path, name: str) -> bytes:
    with open_bytes(path, name) as stream:
        return stream.read(_SAMPLE_BYTES)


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
            raise self._wrong_encoding(self.encoding, f"is not valid {self.encoding}") from error

    def _find_encoding(self) -> str:
        start = first_bytes(self.path, self.name)
        is_wide = b"\0" in start[:4]
        # The library holds what it is given in memory, and can take sound UTF-8 for Windows-1252.
        sample = start[:16] if is_wide else self._around_first_fault()
        if sample is None:
            return "utf-8"
        found = charset_normalizer.from_bytes(
            sample, 1, len(sample), threshold=_MOST_MESS, cp_isolation=_WIDE if is_wide else _OTHERS
        ).best()
        if found is None or (found.encoding == "cp1252" and _NOT_WESTERN.search(sample)):
            raise self._wrong_encoding("utf-8", "is neither UTF-8 nor Windows-1252")
        if found.encoding == "cp1252":
            self.notes.append("it is not UTF-8, so it was read as Windows-1252")
        return found.encoding

    def _around_first_fault(self) -> bytes | None:
        """Some bytes where the file stops being UTF-8. None if it never does."""
        try:
            with self._open("utf-8", "strict") as stream:
                while stream.read(_BLOCK):
                    pass
        except UnicodeDecodeError as error:
            return error.object[max(0, error.start - _SAMPLE_BYTES) :][: 2 * _SAMPLE_BYTES]
        return None

    def _wrong_encoding(self, encoding: str, fault: str) -> OrpoError:
        line = 1
        with self._open(encoding, "replace") as stream:
            while block := stream.read(_BLOCK):
                line += block.partition("\ufffd")[0].count("\n")
                if "\ufffd" in block:
                    break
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
