# The base model of the ORPO paper. It has no chat template, so messages use the built-in one.
path: mistralai/Mistral-7B-v0.1
