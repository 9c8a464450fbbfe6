"""The step, the loop and its hooks, the optimiser, checkpoints and resuming."""
