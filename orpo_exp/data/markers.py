"""Keeps a turn's or an end's marker inside someone's text from becoming the control token.

The text is escaped before it goes through the template. The tokeniser then gives control tokens to
the template's markers alone, and spells the escaped ones as it would any other text.
"""

import json
import re
import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

Ids = list[int]
_ESCAPE = "\ufdd0"  # Unicode keeps it for programs' own use.
_MARKER = re.compile(r"<[|\uff5c][^\s<>]+>|<[^\s<>]+\|>|</?[a-z]+_[a-z_]+>|\[/?[A-Z_]{3,}\]|</?s>")
_TURN_OR_END = re.compile(r"end.?of.?(text|turn)|eo[tm]|im_|header|system|user|assistant")
# Answers hold these on purpose, as the model wrote them.
_PART_OF_AN_ANSWER = re.compile(r"think|thought|channel|tool", re.IGNORECASE)


class Markers:
    def __init__(self, tokenizer: Any, rendered: str) -> None:
        """`rendered` is the template's text for some plain turns."""
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_padding()  # A tokenizer.json can have these switched on.
        self.backend.no_truncation()
        named = {
            tokenizer.bos_token,
            tokenizer.eos_token,
            tokenizer.pad_token,
            *markers_in(rendered),
        }
        self._ids = {
            token.content: number
            for number, token in self.backend.get_added_tokens_decoder().items()
            if len(token.content.strip()) > 1 and not _PART_OF_AN_ANSWER.search(token.content)
            if token.content in named
            or (token.special and (token.content in rendered or _TURN_OR_END.search(token.content)))
        }
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Every string in it, however deep."""
        if isinstance(value, str):
            return self._pattern.sub(lambda found: found[0][0] + _ESCAPE + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[Ids]:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [
            self._encode_escaped(text, add_special_tokens) if has_escape(text) else encoding.ids
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def _encode_escaped(self, text: str, add_special_tokens: bool) -> Ids:
        renamed, names, own_ids = self._renamed
        text = self._pattern.sub(lambda found: names[found[0]], text).replace(_ESCAPE, "")
        encoding = renamed.encode(text, add_special_tokens=add_special_tokens)
        marked = zip(encoding.ids, encoding.special_tokens_mask, strict=True)
        return [
            n
            for token, is_added in marked
            for n in ([token] if is_added else own_ids.get(token, [token]))
        ]

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[str, str], dict[int, Ids]]:
        """A tokenizer that knows the markers by names that no text holds, those names, and the
        real ids for each of its ids that differ."""
        secret, spec = secrets.token_hex(8), json.loads(self.backend.to_str())
        names = {marker: f"<{secret}{number}>" for marker, number in self._ids.items()}
        for token in spec["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        renamed = Tokenizer.from_str(json.dumps(spec))
        # A Unigram vocabulary has the marker as a piece too, so its text is spelled in two parts.
        own_ids = {
            number: [
                t.id for part in (marker[:1], marker[1:]) for t in renamed.model.tokenize(part)
            ]
            for marker, number in self._ids.items()
        }
        numbers = renamed.get_vocab()
        own_ids |= {numbers[token["content"]]: [token["id"]] for token in spec["added_tokens"]}
        return renamed, names, own_ids


def markers_in(rendered: str) -> list[str]:
    """What looks like a token of its own in a template's text."""
    return list(dict.fromkeys(_MARKER.findall(rendered)))


def has_escape(text: str) -> bool:
    return _ESCAPE in text
