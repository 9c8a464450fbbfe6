"""Typed containers: Parquet, Arrow, and whatever `datasets` holds."""

import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from gzip import GzipFile
from pathlib import Path
from typing import Any

from orpo_exp.data.containers.text import open_bytes
from orpo_exp.data.rows import MAX_ROW_CHARS, Row, Table, is_too_deep, size_of, too_deep, too_large
from orpo_exp.errors import OrpoError, first_line

_BATCH_ROWS = 256


def parquet_table(path: Path, name: str) -> Table:
    import pyarrow
    import pyarrow.parquet

    def rows() -> Iterator[Row]:
        with ExitStack() as stack:
            stream = stack.enter_context(open_bytes(path, name))
            if isinstance(stream, GzipFile):  # Parquet is read by seeking, which gzip does slowly.
                unzipped = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stream, unzipped)
                stream = unzipped
            try:
                file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
                yield from _rows(name, batches, _parquet_features(file.schema_arrow))
            except pyarrow.ArrowException as error:
                raise _unreadable(name, "Parquet", error) from error

    return Table(name, rows)


def arrow_table(path: Path, name: str) -> Table:
    from datasets import Dataset

    try:
        return dataset_table(Dataset.from_file(str(path)), name)
    except (OSError, ValueError) as error:
        raise _unreadable(name, "Arrow", error) from error


def dataset_table(dataset: Any, name: str) -> Table:
    """`dataset` is a `datasets.Dataset`."""
    as_arrow = dataset.with_format("arrow")
    return Table(name, lambda: _rows(name, as_arrow.iter(_BATCH_ROWS), dataset.features))


def checked_row(name: str, number: int, cells: Any) -> Row:
    if is_too_deep(cells):
        raise too_deep(name, f"row {number}")
    if size_of(cells) > MAX_ROW_CHARS:
        raise too_large(name, f"row {number}")
    return Row(f"row {number}", cells)


def _parquet_features(schema: Any) -> dict[str, Any]:
    if b"huggingface" not in (schema.metadata or {}):
        return {}
    from datasets import Features

    return Features.from_arrow_schema(schema)


def _rows(name: str, batches: Iterable[Any], features: dict[str, Any]) -> Iterator[Row]:
    # A ClassLabel column stores numbers, but its names are the answers.
    classes = {column: f.names for column, f in features.items() if hasattr(f, "int2str")}
    records = (cells for batch in batches for cells in _records(batch))
    for number, cells in enumerate(records, 1):
        for column, names in classes.items():
            label = cells[column]
            cells[column] = names[label] if label in range(len(names)) else None
        yield checked_row(name, number, cells)


def _records(batch: Any) -> list[dict[str, Any]]:
    """Arrow gives each tool the fields of all the others, as nulls that a template would print."""
    with_tools = [f.name for f in batch.schema if re.search("parameters:|arguments:", str(f.type))]
    return [
        cells | {n: _without_nulls(cells[n]) for n in with_tools} for cells in batch.to_pylist()
    ]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _unreadable(name: str, kind: str, error: Exception) -> OrpoError:
    return OrpoError(f"{name} is not a whole {kind} file ({first_line(error)}). Write it again.")
