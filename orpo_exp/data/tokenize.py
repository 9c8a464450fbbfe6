"""From samples to token ids. Training sees the tokens that inference will see."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import xxhash

from orpo_exp.data.chat import LOST_TEXT, ChatFormat, Rendered
from orpo_exp.data.rows import RefusedRow, Sample, TokenSample, answer_name, shared_length
from orpo_exp.errors import SkipRow

Ids = list[int]

_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\xa0\u200b\ufeff]")


class Tokens(NamedTuple):
    """One sample's."""

    prompt: Ids
    answers: list[Ids]  # Each with its end token.
    sample: Sample | TokenSample
    text: Rendered | None  # None where the file holds ids.
    dropped: list[int]  # The tokens that followed each answer's end token.
    notes: list[str]


class Encoder:
    has_own_window = False  # Whether the prompt has a window to itself.
    pad_id: int | None = None  # A reward model's.

    def __init__(self, chat: ChatFormat, max_length: int, vocab_size: int) -> None:
        self.chat, self.max_length, self.vocab_size = chat, max_length, vocab_size
        self.backend = chat.markers.backend
        self.start_id = chat.eos_id if chat.bos_id is None else chat.bos_id
        # Text is split at such a token before anything else, so no token reaches across it.
        end = self.backend.get_added_tokens_decoder().get(chat.end_id)
        self._barrier = end.content if end and not (end.normalized or end.single_word) else None

    def tokenise(self, samples: Sequence[Sample | TokenSample]) -> list[Tokens | SkipRow]:
        """Each sample's tokens, uncut, or why it has none. All the texts go in one call."""
        rendered = [self._render(sample) for sample in samples]
        tokens = self._tokenise([text for text in rendered if isinstance(text, Rendered)])
        results: list[Tokens | SkipRow] = []
        for sample, text in zip(samples, rendered, strict=True):
            try:
                if isinstance(text, SkipRow):
                    results.append(text)
                elif isinstance(sample, TokenSample):
                    results.append(self._checked(self._from_ids(sample)))
                elif text is not None:
                    results.append(self._checked(self._from_text(sample, text, next(tokens))))
            except SkipRow as skip:
                results.append(skip)
        return results

    def tokenise_one(self, sample: Sample | TokenSample) -> Tokens:
        (found,) = self.tokenise([sample])
        if isinstance(found, SkipRow):
            raise found
        return found

    def prompt_ids(self, sample: Sample) -> Ids:
        """The whole prompt, as inference sends it. It raises `SkipRow` if there is none."""
        text = self._render(sample)
        if not isinstance(text, Rendered):
            raise text or SkipRow()
        return self._as_sent(text, next(self._tokenise([text]))[0])

    def require_known(self, ids: Ids) -> None:
        """Such ids are another model's, so the rows that happen to be in range are wrong too."""
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocab_size:
                raise RefusedRow(
                    f"the token id {token} is outside the model's vocabulary of {self.vocab_size}. "
                    "Use the tokenizer that belongs to the model."
                )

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

    def _from_text(self, sample: Sample, text: Rendered, tokens: list[Ids]) -> Tokens:
        prompt, *answers = self._parts(text, tokens)
        notes, dropped = list(_oddities(sample, text)), [0] * len(answers)
        if any(text.lost):
            notes.append(LOST_TEXT)
            dropped = [len(ids) for ids in self.chat.markers.encode(text.lost)]
        return Tokens(prompt, answers, sample, text, dropped, notes)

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

    def _from_ids(self, sample: TokenSample) -> Tokens:
        ends, count = (self.chat.eos_id, self.chat.end_id), len(sample.answers)
        answers, dropped, notes = list(sample.answers), [0] * count, []
        for place, ids in enumerate(answers):
            end = next((at for at, token in enumerate(ids) if token in ends), None)
            if not ids or (end == 0 and count > 1):
                raise SkipRow(f"{answer_name(place, count)} is empty")
            if end is None and sample.stopped[place]:
                answers[place] = [*ids, self.chat.end_id]
                notes.append("had an answer with no end token, so one was added")
            elif end is not None and end < len(ids) - 1 and count > 1:
                answers[place], dropped[place] = ids[: end + 1], len(ids) - end - 1
                notes.append(LOST_TEXT)
        return Tokens(sample.prompt, answers, sample, None, dropped, notes)

    def _start_once(self, ids: Ids, start: Ids) -> Ids:
        while len(ids) > 1 and ids[0] == ids[1] == self.chat.bos_id:
            ids = ids[1:]
        return ids if ids[: len(start)] == start else start + ids

    def _checked(self, tokens: Tokens) -> Tokens:
        prompt, answers = tokens.prompt, tokens.answers
        if not prompt:  # Something must predict the answer's first token.
            prompt = [self.start_id]
            if all(len(answer) > 1 and answer[0] == self.start_id for answer in answers):
                answers = [answer[1:] for answer in answers]
        for ids in (prompt, *answers):
            self.require_known(ids)
        return tokens._replace(prompt=prompt, answers=answers)


class SeparateEncoder(Encoder):
    """For an encoder-decoder: each text on its own, in a window of its own."""

    has_own_window = True

    def _render(self, sample: Sample | TokenSample) -> Rendered | SkipRow | None:
        if sample.prompt is None:
            return SkipRow(
                "an encoder-decoder needs a prompt, so plain text takes a model like gpt2"
            )
        if isinstance(sample, Sample) and any(answer.tool_calls for answer in sample.answers):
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


class ScoringEncoder(Encoder):
    """For a reward model. As in transformers, it scores the whole rendered conversation at its last
    token that is no padding. One more token follows, since no slot reads an answer's last."""

    def __init__(self, chat: ChatFormat, max_length: int, vocab_size: int, pad_id: int) -> None:
        super().__init__(chat, max_length, vocab_size)
        self.pad_id = pad_id
        self._closing = chat.markers.encode([chat.closing])[0] or [chat.end_id]

    def _checked(self, tokens: Tokens) -> Tokens:
        chat, text = self.chat, tokens.text
        is_chat = chat.end_id in tokens.prompt if text is None else text.used_template
        ends = [*text.end_ids] if text else [ids[-1] for ids in tokens.answers]
        answers = []
        for ids, end in zip(tokens.answers, ends, strict=True):
            if is_chat and end in (None, chat.end_id):
                ids = [*(ids if end is None else ids[:-1]), *self._closing]
            while len(ids) > 1 and ids[-1] == self.pad_id:
                ids = ids[:-1]
            answers.append([*ids, chat.end_id])
        return super()._checked(tokens._replace(answers=answers))


def _ended(ids: Ids, end_id: int | None) -> Ids:
    return ids if end_id is None else [*ids, end_id]


def prompt_hash(sample: Sample | TokenSample) -> int:
    """Of the raw prompt, so the split is the same for every model, and in every schema."""
    if isinstance(sample, TokenSample):
        is_text = len(sample.prompt) <= 1 and len(sample.answers) == 1
        text = repr(sample.answers[0] if is_text else sample.prompt)
    elif isinstance(sample.prompt, list):
        text = "\0".join(m["content"].strip() for m in sample.prompt if m["role"] != "system")
    else:
        text = (sample.prompt or "").strip() or sample.answers[0].text.strip()
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))


def _oddities(sample: Sample, text: Rendered) -> Iterator[str]:
    """What the user may not have meant. It is counted; the text stays as typed."""
    yield from dict.fromkeys(text.notes)
    if isinstance(sample.prompt, str) and not sample.prompt.strip():
        yield "have an empty prompt"
    elif text.used_template:
        typed = [*(answer.text for answer in sample.answers), sample.prompt]
        if any(isinstance(t, str) and t != t.strip(" ") for t in typed):
            yield "have spaces around a text, kept as typed"
    if any(map(_INVISIBLE.search, text.wholes)):
        yield "have no-break spaces or control characters, kept as typed"
    if not all(unicodedata.is_normalized("NFC", whole) for whole in text.wholes):
        yield "have accents or symbols in a form other than Unicode's NFC, kept as typed"
