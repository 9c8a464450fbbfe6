"""What the tasks share: a job's inputs, its starting model, and its record in a folder."""
