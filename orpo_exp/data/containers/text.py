"""Text files as people save them: gzipped or not, in several encodings, with any line ends."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes
from fsspec.compression import compr

from orpo_exp.data.rows import MAX_ROW_CHARS, Row, Table, too_large
from orpo_exp.errors import OrpoError, first_line

_WIDE = ("utf_16", "utf_16_le", "utf_16_be", "utf_32")
# The other code pages are there to be told from Windows-1252. They are read only when named.
_CANDIDATES = ["utf_8", *_WIDE, "cp1252", "cp1250", "cp1251", "cp1253", "gb18030", "shift_jis"]
_DETECTED_BYTES = 8 << 20
_BLOCK = 1 << 20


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


def first_bytes(path: Path, name: str, count: int = 4096) -> bytes:
    with open_bytes(path, name) as stream:
        return stream.read(count)


class TextFile:
    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        self.path, self.name = path, name
        self.encoding = encoding or _encoding_of(first_bytes(path, name, _DETECTED_BYTES))
        self.notes: list[str] = []
        if self.encoding == "cp1252" and encoding is None:
            self.notes.append("it is not UTF-8, so it was read as Windows-1252")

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
    def _open(self, errors: str) -> Iterator[IO[str]]:
        with open_bytes(self.path, self.name) as raw:
            yield io.TextIOWrapper(raw, encoding=self.encoding, errors=errors, newline=None)

    @contextmanager
    def _checked(self) -> Iterator[IO[str]]:
        try:
            with self._open("strict") as stream:
                yield stream
        except UnicodeError as error:
            raise self._wrong_encoding() from error

    def _wrong_encoding(self) -> OrpoError:
        line = 1
        with self._open("replace") as stream:
            while block := stream.read(_BLOCK):
                line += block.partition("\ufffd")[0].count("\n")
                if "\ufffd" in block:
                    break
        return OrpoError(
            f"{self.name}, line {line}: the text is not valid {self.encoding}. Save the file as "
            "UTF-8, or name its encoding, such as data.encoding=cp1252, cp1251, gbk or shift_jis."
        )


def _encoding_of(start: bytes) -> str:
    """UTF-8 unless the bytes are clearly something else. A wrong guess of UTF-8 fails loudly."""
    matches = from_bytes(start, cp_isolation=_CANDIDATES, threshold=100, preemptive_behaviour=False)
    if (best := matches.best()) is not None and best.encoding in _WIDE:
        return best.encoding
    likeliest = [m for m in matches if best and m.chaos <= best.chaos]
    is_western = any("cp1252" in match.could_be_from_charset for match in likeliest)
    has_utf8 = start.isascii() or not start.decode("utf-8", "ignore").isascii()
    return "cp1252" if is_western and not has_utf8 else "utf-8"


def lines_table(file: TextFile) -> Table:
    """Plain text: each line that isn't blank is one text."""

    def rows() -> Iterator[Row]:
        for number, line in enumerate(file.lines(), 1):
            if line.strip():
                yield Row(f"line {number}", {"text": line.removesuffix("\n")})

    return Table(file.name, rows, file.notes)
