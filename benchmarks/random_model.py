"""Saves random weights for a config, to time its shape where no model can be downloaded.

It needs torch. The tokenizer's ids must fit the config's vocabulary.

    python random_model.py CONFIG.json TOKENIZER FOLDER
"""

import sys

import transformers

if __name__ == "__main__":
    config_file, tokenizer_name, folder = sys.argv[1:]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos")}
    config = transformers.AutoConfig.from_pretrained(config_file, **ids)
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
