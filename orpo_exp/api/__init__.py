"""The Python API: the command's jobs, and the `Trainer`."""
