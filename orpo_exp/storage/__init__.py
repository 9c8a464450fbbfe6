"""Files, locks and the run folder, locally and on `gs://`."""
