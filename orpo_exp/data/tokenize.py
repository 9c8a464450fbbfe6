"""From samples to token ids. Training sees the tokens that inference will see."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from orpo_exp.data.chat import LOST_TEXT, ChatFormat, Rendered
from orpo_exp.data.reasoning import opens_reasoning, split_reasoning
from orpo_exp.data.rows import Sample, TokenSample, shared_length
from orpo_exp.errors import SkipRow
from orpo_exp.types import Example

Ids = list[int]
Cut = Callable[[Ids, Ids, Ids], tuple[Ids, Ids, Ids]]  # Of a prompt and its two answers.

_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\xa0\u200b\ufeff]")


class ForeignToken(SkipRow):
    """The ids are another model's, so the rows that happen to be in range are wrong too."""


class Encoded(NamedTuple):
    """One row: a single example, or the windows of a long plain text."""

    examples: list[Example]
    full_lengths: tuple[int, int, int]  # Of the prompt and the answers, before any cut.
    prompt_hash: int
    end_ids: list[int]
    used_template: bool
    notes: list[str]
    label: str | None = None


class Encoder:
    def __init__(self, chat: ChatFormat, max_length: int, vocab_size: int) -> None:
        self.chat, self.max_length, self.vocab_size = chat, max_length, vocab_size
        self.backend = chat.markers.backend
        # Text is split at such a token before anything else, so no token reaches across it.
        end = self.backend.get_added_tokens_decoder().get(chat.end_id)
        self._barrier = end.content if end and not (end.normalized or end.single_word) else None

    def encode(self, samples: list[Sample | TokenSample]) -> list[Encoded | SkipRow]:
        """Each sample's tokens, or why it has none. All the texts are tokenised in one call."""
        rendered = [self._render(sample) for sample in samples]
        tokens = self._tokenise([text for text in rendered if isinstance(text, Rendered)])
        results: list[Encoded | SkipRow] = []
        for sample, text in zip(samples, rendered, strict=True):
            try:
                if isinstance(sample, TokenSample):
                    results.append(self._from_ids(sample))
                elif isinstance(text, Rendered):
                    results.append(self._from_text(sample, text, next(tokens)))
                elif text is not None:
                    results.append(text)
            except SkipRow as skip:
                results.append(skip)
        return results

    def prompt_ids(self, sample: Sample) -> Ids:
        """The whole prompt, as inference sends it. It raises `SkipRow` if there is none."""
        text = self._render(sample)
        if not isinstance(text, Rendered):
            raise text or SkipRow()
        return self._as_sent(text, next(self._tokenise([text]))[0])

    def _as_sent(self, text: Rendered, ids: Ids) -> Ids:
        return self._start_once(ids, text.start_ids)

    def _render(self, sample: Sample | TokenSample) -> Rendered | SkipRow | None:
        if isinstance(sample, TokenSample):
            return None
        try:
            rendered = self.chat.render(sample)
            "".join(rendered.wholes).encode()
        except UnicodeEncodeError:
            return SkipRow("the text holds half of a Unicode surrogate pair")
        except SkipRow as skip:
            return skip
        return rendered

    def _tokenise(self, rendered: list[Rendered]) -> Iterator[list[Ids]]:
        """Each prompt's ids, then its wholes'. The turns that they share are tokenised once."""
        starts = [self._last_shared_barrier(text) for text in rendered]
        pieces = [
            piece
            for text, start in zip(rendered, starts, strict=True)
            for piece in (text.prompt, *(whole[start:] for whole in text.wholes))
        ]
        encodings = iter(self.chat.markers.encode(pieces))
        for text, start in zip(rendered, starts, strict=True):
            prompt = next(encodings)
            shared = prompt[: -1 - prompt[::-1].index(self.chat.end_id)] if start else []
            yield [prompt, *(shared + next(encodings) for _ in text.wholes)]

    def _last_shared_barrier(self, text: Rendered) -> int:
        if self._barrier is None:
            return 0
        before, barrier, _ = text.prompt.rpartition(self._barrier)
        is_shared = all(whole.startswith(before + barrier) for whole in text.wholes)
        return len(before) if is_shared else 0

    def _from_text(self, sample: Sample, text: Rendered, tokens: list[Ids]) -> Encoded:
        prompt, *answers = self._parts(text, tokens)
        notes = [*sample.notes, *_oddities(sample, text)]
        cut_to_fit = partial(self._cut_conversation, sample, text) if text.used_template else None
        examples, lengths = self._fit(prompt, answers, sample.prompt is None, cut_to_fit)
        if len(examples) > 1:
            notes.append("were split into windows")
        if any(text.lost):
            notes.append(LOST_TEXT)
            lost = [*map(len, self.chat.markers.encode(text.lost)), 0]
            lengths = (lengths[0], lengths[1] + lost[0], lengths[2] + lost[1])
        end_ids = [end_id for end_id in text.end_ids if end_id is not None]
        hashed = prompt_hash(sample)
        return Encoded(examples, lengths, hashed, end_ids, text.used_template, notes, sample.label)

    def _cut_conversation(
        self, sample: Sample, text: Rendered, prompt: Ids, chosen: Ids, rejected: Ids
    ) -> tuple[Ids, Ids, Ids]:
        """What is left is a prompt that inference could send, so only whole exchanges go."""
        window, longest = self.max_length, max(len(chosen), len(rejected))
        if len(prompt) <= self._room_beside(longest) and longest <= window:
            return prompt, chosen, rejected
        is_opened = opens_reasoning(text.prompt)
        # A cut would cost these answers their final part.
        uncuttable = [
            len(ids)
            for ids, answer in zip((chosen, rejected), text.answers, strict=False)
            if answer.tool_calls or _has_reasoning(answer.inline(), is_opened)
        ]
        budget = self._room_beside(max([min(longest, window // 2), *uncuttable]))
        if len(prompt) > budget and (shorter := self.chat.shorter_samples(sample)):
            at = bisect_left(shorter, True, key=lambda s: len(self.prompt_ids(s)) <= budget)
            text = self.chat.render(shorter[min(at, len(shorter) - 1)])
            prompt, chosen, rejected = [*self._parts(text, next(self._tokenise([text]))), []][:3]
        room = self._room_beside(len(prompt))
        if len(prompt) > window or room < max(1, min(longest, window // 4)):
            raise SkipRow(f"the question leaves its answers no room in data.max_length={window}")
        if max(uncuttable, default=0) > room:
            raise SkipRow(
                f"a cut to data.max_length={window} would lose the final answer after its "
                "reasoning, or a part of a tool call"
            )
        return prompt, chosen[:room], rejected[:room]

    def _room_beside(self, length: int) -> int:
        """For a prompt beside an answer of this length, or for an answer beside such a prompt."""
        return self.max_length - length

    def _parts(self, text: Rendered, tokens: list[Ids]) -> list[Ids]:
        """The prompt, and each answer with its end token."""
        prompt, *wholes = (self._start_once(ids, text.start_ids) for ids in tokens)
        shared = min(shared_length(prompt, whole) for whole in wholes)
        # A token that spans the seam goes to the answers, where the user's own text makes it do so.
        is_users_seam = not text.used_template or any(a.text[:1].isspace() for a in text.answers)
        if shared < len(prompt) and not is_users_seam:
            rests = [self._continuation(whole[len(text.prompt) :]) for whole in text.wholes]
            wholes = [
                w if w[: len(prompt)] == prompt else prompt + r
                for w, r in zip(wholes, rests, strict=True)
            ]
            shared = len(prompt)
        ended = zip(wholes, text.end_ids, strict=True)
        return [prompt[:shared], *(_ended(whole[shared:], end_id) for whole, end_id in ended)]

    def _continuation(self, text: str) -> Ids:
        """The ids of a text in mid-sequence. At a start, some tokenizers would add a space."""
        for anchor in ("\n", ".", "0", "a", ""):
            before, both = self.chat.markers.encode([anchor, anchor + text])
            if both[: len(before)] == before:
                break
        return both[len(before) :]

    def _cut(self, prompt: Ids, chosen: Ids, rejected: Ids, start_id: int) -> tuple[Ids, Ids, Ids]:
        return cut(prompt, chosen, rejected, self.max_length, start_id)

    def _from_ids(self, sample: TokenSample) -> Encoded:
        ends, notes = (self.chat.eos_id, self.chat.end_id), []
        answers = [ids for ids in (sample.chosen, sample.rejected) if ids is not None]
        for place, ids in enumerate(answers):
            end = next((at for at, token in enumerate(ids) if token in ends), None)
            if not ids or (end == 0 and sample.rejected is not None):
                raise SkipRow(f"the {('chosen', 'rejected')[place]} answer is empty")
            if end is None and sample.stopped[place]:
                answers[place] = [*ids, self.chat.end_id]
                notes.append("had an answer with no end token, so one was added")
            elif end is not None and end < len(ids) - 1 and sample.rejected is not None:
                answers[place] = ids[: end + 1]
                notes.append(LOST_TEXT)
        examples, lengths = self._fit(sample.prompt, answers, split=False)
        lengths = (
            lengths[0],
            max(lengths[1], len(sample.chosen)),
            max(lengths[2], len(sample.rejected or ())),
        )
        is_text = len(sample.prompt) <= 1 and sample.rejected is None
        hashed = _hash(repr(sample.chosen if is_text else sample.prompt))
        return Encoded(examples, lengths, hashed, [self.chat.end_id], False, list(set(notes)))

    def _start_once(self, ids: Ids, start: Ids) -> Ids:
        while len(ids) > 1 and ids[0] == ids[1] == self.chat.bos_id:
            ids = ids[1:]
        return ids if ids[: len(start)] == start else start + ids

    def _fit(
        self, prompt: Ids, answers: list[Ids], split: bool, cut_to_fit: Cut | None = None
    ) -> tuple[list[Example], tuple[int, int, int]]:
        start_id = self.chat.eos_id if self.chat.bos_id is None else self.chat.bos_id
        if not prompt:  # Something must predict the answer's first token.
            prompt = [start_id]
            if all(len(answer) > 1 and answer[0] == start_id for answer in answers):
                answers = [answer[1:] for answer in answers]
        chosen, rejected = answers[0], answers[1] if len(answers) > 1 else []
        for token in (min(prompt + chosen + rejected), max(prompt + chosen + rejected)):
            if not 0 <= token < self.vocab_size:
                raise ForeignToken(
                    f"the token id {token} is outside the model's vocabulary of {self.vocab_size}. "
                    "Use the tokenizer that belongs to the model."
                )
        if split:
            parts = windows(prompt, chosen, self.max_length, repeat_start=bool(self.chat.start_ids))
            return [_example(*part, []) for part in parts], (0, 0, 0)
        if chosen == rejected:
            raise SkipRow("the two answers are the same")
        kept = (cut_to_fit or partial(self._cut, start_id=start_id))(prompt, chosen, rejected)
        if kept[1] == kept[2]:
            raise SkipRow(
                f"the two answers are the same once cut to data.max_length={self.max_length}"
            )
        return [_example(*kept)], (len(prompt), len(chosen), len(rejected))


class SeparateEncoder(Encoder):
    """For an encoder-decoder: each text on its own, in a window of its own."""

    def _render(self, sample: Sample | TokenSample) -> Rendered | SkipRow | None:
        if sample.prompt is None:
            return SkipRow(
                "an encoder-decoder needs a prompt, so plain text takes a model like gpt2"
            )
        if any(extra["tool_calls"] for extra in getattr(sample, "extras", ())):
            return SkipRow("the answer is a tool call, which an encoder-decoder has no form for")
        return super()._render(sample)

    def _tokenise(self, rendered: list[Rendered]) -> Iterator[list[Ids]]:
        end = self.chat.tokenizer.eos_token
        pieces = [
            piece
            for text in rendered
            for piece in (text.prompt, *(a.inline() for a in text.answers))
        ]
        pieces = [piece.removesuffix(end) for piece in pieces]
        encodings = iter(self.chat.markers.encode(pieces, add_special_tokens=True))
        for text in rendered:
            yield [next(encodings) for _ in range(1 + len(text.answers))]

    def _as_sent(self, text: Rendered, ids: Ids) -> Ids:
        return ids

    def _parts(self, text: Rendered, tokens: list[Ids]) -> list[Ids]:
        eos_id = self.chat.eos_id
        bare = [ids[:-1] if ids[-1:] == [eos_id] else ids for ids in tokens[1:]]
        ends = [None if end_id is None else eos_id for end_id in text.end_ids]
        return [tokens[0], *map(_ended, bare, ends)]

    def _room_beside(self, length: int) -> int:
        return self.max_length

    def _cut(self, prompt: Ids, chosen: Ids, rejected: Ids, start_id: int) -> tuple[Ids, Ids, Ids]:
        window = self.max_length
        return prompt[-window:], chosen[:window], rejected[:window]


def cut(
    prompt: Ids, chosen: Ids, rejected: Ids, window: int, start_id: int
) -> tuple[Ids, Ids, Ids]:
    """Cut the least that fits. The answers may claim up to half of the window from the prompt."""
    keep = min(len(prompt), window - min(max(len(chosen), len(rejected)), window // 2))
    kept = prompt[len(prompt) - keep :]
    if prompt[0] == start_id:
        kept = [start_id, *kept[1:]]
    return kept, chosen[: window - keep], rejected[: window - keep]


def windows(start: Ids, text: Ids, window: int, repeat_start: bool) -> Iterator[tuple[Ids, Ids]]:
    """(context, scored tokens) that score each token of `text` exactly once."""
    for at in range(0, len(text), window - 1):
        yield start if repeat_start or at == 0 else [text[at - 1]], text[at : at + window - 1]


def _ended(ids: Ids, end_id: int | None) -> Ids:
    return ids if end_id is None else [*ids, end_id]


def _has_reasoning(answer: str, is_opened: bool) -> bool:
    """Where the prompt opens a thought, an answer that never closes one is a plain answer."""
    reasoning, final = split_reasoning(answer, is_opened)
    return bool(reasoning and (final or not is_opened))


def _example(prompt: Ids, chosen: Ids, rejected: Ids) -> Example:
    return Example(*(np.array(ids, np.int32) for ids in (prompt, chosen, rejected)))


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))


def prompt_hash(sample: Sample) -> int:
    """Of the raw prompt, so the split is the same for every model, and in every schema."""
    if isinstance(sample.prompt, list):
        turns = [m["content"].strip() for m in sample.prompt if m["role"] != "system"]
        return _hash("\0".join(turns))
    return _hash((sample.prompt or "").strip() or sample.chosen.strip())


def _oddities(sample: Sample, text: Rendered) -> Iterator[str]:
    """What the user may not have meant. It is counted; the text stays as typed."""
    yield from dict.fromkeys(text.notes)
    if isinstance(sample.prompt, str) and not sample.prompt.strip():
        yield "have an empty prompt"
    elif text.used_template:
        typed = [sample.chosen, sample.rejected, sample.prompt]
        if any(isinstance(t, str) and t != t.strip(" ") for t in typed):
            yield "have spaces around a text, kept as typed"
    if any(map(_INVISIBLE.search, text.wholes)):
        yield "have no-break spaces or control characters, kept as typed"
    if not all(unicodedata.is_normalized("NFC", whole) for whole in text.wholes):
        yield "have accents or symbols in a form other than Unicode's NFC, kept as typed"
