"""Containers: from a file of any supported kind to a table of rows.

JSON, CSV and text are read with the standard library, which leaves values as typed. The readers of
datasets, pandas and pyarrow turn `007` into 7, `NA` into a gap and `2024-01-02` into a date, and
they refuse a column whose type varies.
"""

from collections.abc import Callable
from pathlib import Path

from orpo_exp.data.containers.arrow import arrow_table, parquet_table
from orpo_exp.data.containers.delimited import delimited_table
from orpo_exp.data.containers.json_values import json_table
from orpo_exp.data.containers.text import TextFile, first_bytes, lines_table
from orpo_exp.data.rows import Table, column_key
from orpo_exp.errors import OrpoError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".parquet", ".arrow", ".txt")


def data_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_table(
    path: Path, name: str, encoding: str | None, is_column: Callable[[str], bool]
) -> Table:
    """`is_column` knows the usual column names, which tell a header from a title above it."""
    suffix, start = data_suffix(path), first_bytes(path, name)
    if suffix == ".parquet" or start.startswith(b"PAR1"):
        return parquet_table(path, name)
    if suffix == ".arrow":
        return arrow_table(path, name)
    looks_like_json = start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"["))
    if start.startswith(b"PK\x03\x04") or not (suffix in SUFFIXES or looks_like_json):
        raise OrpoError(
            f"{name} is not a kind of file that can be read. Save it as JSONL, JSON, CSV, TSV, "
            "Parquet or text, with that ending; any of them may be gzipped."
        )
    file = TextFile(path, name, encoding)
    if suffix in (".csv", ".tsv", ".tab"):
        return delimited_table(file, is_column)
    if suffix != ".txt":
        return json_table(file)
    # Excel saves tab-separated tables as .txt, and editors add .txt to anything.
    first = next((line for line in file.lines() if line.strip()), "")
    if len({column_key(cell) for cell in first.split("\t") if is_column(cell)}) >= 2:
        return delimited_table(file, is_column)
    is_jsonl = first.startswith('{"') and is_column(first.split('"')[1])
    return json_table(file) if is_jsonl else lines_table(file)
