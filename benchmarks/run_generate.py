"""Samples with transformers' batched `generate`, as the outside reference. It needs torch.

    python run_generate.py MODEL PROMPTS.jsonl SAMPLES MAX_TOKENS PROMPTS_A_BATCH

It prints the tokens written and the seconds taken, without loading the model.
"""

import json
import sys
import time

import torch
import transformers


def main(name: str, file: str, samples: int, max_tokens: int, batch: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    with open(file, encoding="utf-8") as lines:
        asked = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in lines]
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    ids.sort(key=len)  # So that a batch pads little.
    options = {"do_sample": True, "temperature": 1.0, "top_k": 0, "max_new_tokens": max_tokens}
    torch.manual_seed(0)
    began, tokens = time.perf_counter(), 0
    for start in range(0, len(ids), batch):
        inputs = tokenizer.pad({"input_ids": ids[start : start + batch]}, return_tensors="pt")
        found = model.generate(**inputs, num_return_sequences=samples, **options)
        for answer in found[:, inputs["input_ids"].shape[1] :].tolist():
            tokens += [*answer[:-1], tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1
    print(json.dumps({"tokens": tokens, "seconds": time.perf_counter() - began}))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
