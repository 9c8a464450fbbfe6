"""A job's settings, as validated records. It imports no JAX, so refusals are quick."""
