"""What a model makes of held-out data: scores, labels and sample answers."""
