"""The packed layout: many pairs in a row, and each prompt once."""
