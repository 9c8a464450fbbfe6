"""The padded layout: each answer follows its own copy of the prompt, in a row of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from orpo_exp.trees.example import REFERENCE, Example
from orpo_exp.types import REFERENCE_KEYS

LABEL_PAD = -100


@dataclass
class DPODataCollatorWithPadding:
    """Pads each key of a list of dicts to the batch's longest. A key's name decides how."""

    pad_token_id: int = 0
    label_pad_token_id: int = LABEL_PAD
    is_encoder_decoder: bool | None = False

    def __call__(self, features: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for key in features[0] if features else ():
            values = [feature[key] for feature in features]
            if key.endswith(("_input_ids", "_attention_mask", "_labels")):
                on_left = "prompt" in key and not self.is_encoder_decoder
                batch[key] = _pad(values, self._filler(key), on_left)
            elif key.endswith("_logps"):
                batch[key] = np.asarray(values, np.float32)
            else:
                batch[key] = values
        return batch

    def _filler(self, key: str) -> int:
        if key.endswith("_attention_mask"):
            return 0
        if not self.is_encoder_decoder:
            return self.pad_token_id if key.endswith("_input_ids") else self.label_pad_token_id
        if key.startswith("prompt") and key.endswith("_input_ids"):
            return self.pad_token_id
        if key.startswith(("chosen", "rejected")) or "decoder" in key:
            return self.label_pad_token_id
        raise ValueError(
            f"Can't tell how to pad '{key}' for an encoder-decoder. Expected prompt_input_ids, "
            "or a key that starts with chosen or rejected, or that contains decoder."
        )


def _pad(sequences: list[Any], filler: int, on_left: bool) -> np.ndarray:
    width = max(map(len, sequences))
    padded = np.full((len(sequences), width), filler, np.int32)
    for row, sequence in zip(padded, sequences, strict=True):
        start = width - len(sequence) if on_left else 0
        row[start : start + len(sequence)] = sequence
    return padded


def pad_examples(
    examples: Sequence[Example],
    pairs: int,
    width: int,
    is_encoder_decoder: bool,
) -> dict[str, np.ndarray]:
    """A batch of arrays [pairs, width]. The rows beyond `examples` are filler."""
    features = [_features(example, is_encoder_decoder) for example in examples]
    collate = DPODataCollatorWithPadding(is_encoder_decoder=is_encoder_decoder)
    spare = (0, pairs - len(examples))
    batch = {
        key: np.pad(x, (spare, (0, width - x.shape[1])), constant_values=filler_for(key))
        for key, x in collate(features).items()
    }
    if REFERENCE in examples[0].answer_columns:
        known = [example.answer_columns[REFERENCE] for example in examples]
        reference = np.array([[own[0].sum(), own[-1].sum()] for own in known])
        batch |= zip(REFERENCE_KEYS, np.pad(reference, (spare, (0, 0))).T.astype("f4"), strict=True)
    return batch


def _features(example: Example, is_encoder_decoder: bool) -> dict[str, np.ndarray]:
    prompt, (chosen, *rejected) = example.prompt_ids, (answer.ids for answer in example.answers)
    answers = {"chosen": chosen, "rejected": rejected[0] if rejected else chosen[:0]}
    if is_encoder_decoder:
        features = {"prompt_input_ids": prompt, "prompt_attention_mask": np.ones(len(prompt))}
        return features | {f"{side}_labels": answer for side, answer in answers.items()}
    features = {}
    for side, answer in answers.items():
        features[f"{side}_input_ids"] = np.concatenate([prompt, answer])
        features[f"{side}_attention_mask"] = np.ones(len(prompt) + len(answer))
        features[f"{side}_labels"] = np.concatenate([np.full(len(prompt), LABEL_PAD), answer])
    return features


def filler_for(key: str, label_pad: int = LABEL_PAD, token_pad: int = 0) -> int:
    """What pads a decoder's array of this name."""
    return label_pad if key.endswith("_labels") else token_pad if key.endswith("_ids") else 0
