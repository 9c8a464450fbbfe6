"""Model families. Each is one module, named as the `model_type` in its `config.json`, with

    def translate(config: dict) -> ModelSpec
    def weights(spec: ModelSpec) -> list[Weight]    # read both when loading and when exporting
    PREFIX: str           # what checkpoints of the bare model leave off their names
    ARCHITECTURE: str     # the transformers class of the export

Where the config can't be trusted to say whether the head is tied, a family also defines

    def settle_head(config: dict, has_own_head: bool) -> dict
"""
