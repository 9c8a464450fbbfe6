"""Schemas: what a table's columns mean. Each is one module here, with

    NAME: str       # printed when it is chosen
    ORDER: int      # lower is tried first
    def recognise(columns: Columns) -> Reader | None

A reader turns a row's cells into a sample, or raises `SkipRow` with the reason.
"""

from itertools import islice

from orpo_exp.data.rows import Table, column_key
from orpo_exp.data.schemas._columns import Columns, Context, Reader
from orpo_exp.data.schemas._names import KNOWN_COLUMNS
from orpo_exp.errors import OrpoError
from orpo_exp.plugins import load_plugin, plugin_names

__all__ = ["Context", "is_column", "recognise"]

_SAMPLE_ROWS = 500


def is_column(name: str) -> bool:
    return column_key(name) in KNOWN_COLUMNS


def recognise(table: Table, context: Context) -> tuple[str, Reader] | None:
    """A description of the table's schema, and its reader. None for a table with no rows."""
    sample = list(islice(table.rows(), _SAMPLE_ROWS))
    if not sample:
        return None
    if not any(row.cells for row in sample):
        raise OrpoError(
            f"{table.name}, {sample[0].place}: {sample[0].problem or 'the row has no fields'}. "
            "Give each row a prompt, a chosen and a rejected answer."
        )
    schemas = [load_plugin(__name__, name) for name in plugin_names(__name__)]
    for schema in sorted(schemas, key=lambda schema: schema.ORDER):
        columns = Columns(table.name, sample, context)
        reader = schema.recognise(columns)
        if reader is not None and columns.obeys_overrides():
            return columns.describe(schema.NAME), reader
    raise columns.unrecognised()
