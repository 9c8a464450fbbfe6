"""JSONL and JSON arrays, told apart by their content and read one record at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from orpo_exp.data.containers.text import TextFile
from orpo_exp.data.rows import MAX_ROW_CHARS, Number, Row, Table, is_too_deep, too_deep, too_large
from orpo_exp.errors import OrpoError

_DECODER = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=float)
_BETWEEN = re.compile(r"[\s,\ufeff]+|//.*|```\w*")  # Comments, and the fence of a pasted block.
_ARRAY = re.compile(r'\[|(\{\s*"(?:data|rows|records|items|examples|pairs|train)"\s*:\s*\[)')


class _Cursor:
    """A place in a file, with more than one largest row buffered beyond it."""

    def __init__(self, file: TextFile) -> None:
        self.name, self.blocks = file.name, file.blocks()
        self.text, self.at, self.line, self.all_read = "", 0, 1, False

    def move_to(self, place: int) -> None:
        self.line += self.text.count("\n", self.at, place)
        self.at = place
        if not self.all_read and len(self.text) - place <= MAX_ROW_CHARS:
            self.text, self.at = self.text[place:], 0
            while not self.all_read and len(self.text) <= 2 * MAX_ROW_CHARS:
                block = next(self.blocks, None)
                self.text, self.all_read = self.text + (block or ""), block is None

    def next_char(self) -> str:
        """Move past what lies between records. Empty at the end of the file."""
        self.move_to(self.at)
        while gap := _BETWEEN.match(self.text, self.at):
            self.move_to(gap.end())
        return self.text[self.at : self.at + 1]

    def value(self) -> Any:
        try:
            value, end = _DECODER.raw_decode(self.text, self.at)
        except RecursionError as error:
            raise too_deep(self.name, f"line {self.line}") from error
        except json.JSONDecodeError as error:
            ran_out = error.msg.startswith("Unterminated") and not self.all_read
            if ran_out or error.pos - self.at > MAX_ROW_CHARS:
                raise too_large(self.name, f"line {self.line}") from error
            line = self.line + self.text.count("\n", self.at, error.pos)
            where = f"column {error.colno}" if line == self.line else f"line {line}"
            fault = error.msg.removesuffix(" at").removesuffix(" starting").lower()
            if self.text[error.pos : error.pos + 1] == "\n" and "control" in fault:
                fault = "the line ends inside a string"
            raise self.error(f"this record is not valid JSON ({fault}, at {where})") from error
        if end - self.at > MAX_ROW_CHARS:
            raise too_large(self.name, f"line {self.line}")
        if is_too_deep(value):
            raise too_deep(self.name, f"line {self.line}")
        self.move_to(end)
        return value

    def error(self, fault: str) -> OrpoError:
        return OrpoError(f"{self.name}, line {self.line}: {fault}. Mend or remove it.")


def json_table(file: TextFile) -> Table:
    return Table(file.name, lambda: _rows(_Cursor(file)), file.notes)


def _rows(cursor: _Cursor) -> Iterator[Row]:
    cursor.next_char()
    closers = ""
    opening = _ARRAY.match(cursor.text, cursor.at)
    if opening and not (opening[1] and _has_other_fields(cursor)):
        closers = "]}" if opening[1] else "]"
        cursor.move_to(opening.end())
    while cursor.next_char() not in ("", closers[:1]):
        place, value = f"line {cursor.line}", cursor.value()
        if isinstance(value, dict):
            yield Row(place, value)
        elif type(value) is str:
            yield Row(place, {"text": value})
        else:
            yield Row(place, {}, "the row is not a JSON object with named fields")
    for closer in closers:
        if cursor.next_char() != closer:
            raise cursor.error(f"the array of rows should end here, with {closers}")
        cursor.move_to(cursor.at + 1)
    if cursor.next_char():
        raise cursor.error("more follows the array of rows; each row must be an object in it")


def _has_other_fields(cursor: _Cursor) -> bool:
    """Then it is a row whose first column is a list, and no wrapper around the rows."""
    try:
        return len(_DECODER.raw_decode(cursor.text, cursor.at)[0]) > 1
    except (json.JSONDecodeError, RecursionError):
        return False
