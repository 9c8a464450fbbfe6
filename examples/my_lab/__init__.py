"""A researcher's own code. It uses only the public names of orpo_exp."""
