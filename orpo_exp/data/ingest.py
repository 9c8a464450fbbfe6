"""One pass over a source: every row comes out as tokens, or with the reason why it doesn't."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from orpo_exp.config.settings import DataSettings
from orpo_exp.console import progress_bar
from orpo_exp.data.rows import Row, Sample, Table, TokenSample, size_of
from orpo_exp.data.schemas import Context, recognise
from orpo_exp.data.sources import Source
from orpo_exp.data.tokenize import Encoded, Encoder, ForeignToken
from orpo_exp.errors import OrpoError, SkipRow

_BATCH_CHARS = 1_000_000  # The tokenizer holds about a hundred bytes for each of them.
_BATCH_ROWS = 2_000


class Ingested(NamedTuple):
    table: int
    row: int  # Counts a table's data rows from 1.
    result: Encoded | SkipRow


def ingest(
    source: Source,
    encoder: Encoder,
    settings: DataSettings,
    needs_pairs: bool,
    schemas: list[dict[str, Any]],
) -> Iterator[Ingested]:
    """Also appends to `schemas` how each table was read."""
    context = Context(source.open(), settings, needs_pairs)
    # A file that can't be recognised should be refused before the others are tokenised.
    found = [recognise(table, context) for table in context.tables]
    with progress_bar("Tokenising", "rows", leave=False, delay=1) as bar:
        for place, (table, schema) in enumerate(zip(context.tables, found, strict=True)):
            schemas.append({"schema": schema[0] if schema else "no rows", "notes": table.notes})
            if schema is None:
                continue
            for batch in _batches(table):
                samples: dict[int, Sample | TokenSample] = {}
                results: dict[int, Encoded | SkipRow] = {}
                for number, row in batch.items():
                    try:
                        if row.problem:
                            raise SkipRow(row.problem)
                        samples[number] = schema[1](row.cells)
                    except SkipRow as skip:
                        results[number] = skip
                results |= zip(samples, encoder.encode(list(samples.values())), strict=True)
                for number, row in batch.items():
                    if isinstance(results[number], ForeignToken):
                        raise OrpoError(f"{table.name}, {row.place}: {results[number]}")
                    yield Ingested(place, number, results[number])
                bar.update(len(batch))


def _batches(table: Table) -> Iterator[dict[int, Row]]:
    batch, size = {}, 0
    for number, row in enumerate(table.rows(), 1):
        batch[number] = row
        size += size_of(row.cells)
        if size >= _BATCH_CHARS or len(batch) >= _BATCH_ROWS:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch
