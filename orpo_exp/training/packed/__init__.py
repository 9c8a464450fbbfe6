"""The packed layout: many examples in a row, and each common prefix once."""
