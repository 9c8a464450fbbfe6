"""Model families. Each is one module, named as the `model_type` in its `config.json`, with

def translate(config: dict) -> DecoderSpec
WEIGHTS: list[Weight]     # read both when loading and when exporting
PREFIX: str               # what checkpoints of the bare model leave off their names
ARCHITECTURE: str         # the transformers class of the export
"""
