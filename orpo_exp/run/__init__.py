"""The tasks, and the run folder that they write."""
