"""From a sample to the texts that the model will see, through one chat template."""

import re
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from orpo_exp.data.rows import Message, Sample
from orpo_exp.data.turns import turn
from orpo_exp.errors import OrpoError, SkipRow, first_line

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
TODAY = datetime(2025, 1, 1)  # A template that prints the date must not change the tokens daily.
_QUESTION, _ANSWER = "PROBE-QUESTION", "PROBE-ANSWER"


class Rendered(NamedTuple):
    prompt: str
    wholes: list[str]  # The prompt with each answer, up to but not including the end token.
    start_ids: list[int]  # What must come first, unless the text already begins with it.
    end_id: int
    used_template: bool
    lost_text: bool  # An answer went on after an end token.
    answers: list[str]  # Alone, and without end tokens.


class ChatFormat:
    """A tokenizer's and a template's rules for starts, turns and ends, learnt by trying them."""

    def __init__(self, tokenizer: Any, choice: str, own_template: str | None = None) -> None:
        """`choice` is "auto", "none", or the file that `own_template` was read from."""
        self.tokenizer = tokenizer
        self.choice = choice
        if tokenizer.eos_token_id is None:
            raise OrpoError("The tokenizer has no end token. Set eos_token in its config file.")
        self.eos_id: int = tokenizer.eos_token_id
        self.bos_id: int | None = tokenizer.bos_token_id
        first = tokenizer("a")["input_ids"][:1]
        self.start_ids: list[int] = first if first == [self.bos_id] else []

        template = own_template or _model_template(tokenizer)
        self.is_built_in = template is None
        self.wraps_strings = template is not None and choice != "none"
        self.template = template or ("{{ bos_token }}" if self.start_ids else "") + PLAIN_TEMPLATE
        self._dated_template = _with_fixed_date(self.template)
        try:
            self._probe()
        except SkipRow as error:
            raise OrpoError(
                f"data.chat_template={choice}: on a plain question and answer, {error}. "
                "Set data.chat_template to a working Jinja file."
            ) from error

    def _probe(self) -> None:
        question = [turn("user", _QUESTION)]
        asked = self._apply(question, ask=True)
        whole = self._apply([*question, turn("assistant", _ANSWER)], ask=False)
        if _ANSWER not in whole or _QUESTION not in asked:
            raise SkipRow("the chat template leaves out a message's content")
        self._tail = whole.rpartition(_ANSWER)[2]
        added = self.tokenizer.added_tokens_decoder.values()
        specials = {*self.tokenizer.all_special_tokens, *(t.content for t in added if t.special)}
        found = [(self._tail.find(s), -len(s), s) for s in specials if s and s in self._tail]
        place, _, self._end = min(found, default=(0, 0, self.tokenizer.eos_token))
        self._before_end = self._tail[:place]
        self.end_id: int = self.tokenizer.convert_tokens_to_ids(self._end)

        before, _, self._after_question = asked.rpartition(_QUESTION)
        self._before_question = before[before.rfind(self._end) :] if self._end in before else before
        unasked = self._apply(question, ask=False)
        cue = asked.removeprefix(unasked) if asked.startswith(unasked) else ""
        self._prompt_ending = cue.strip() or self._after_question.strip()
        bos = self.tokenizer.bos_token or ""
        self._template_start_ids = (
            [self.tokenizer.bos_token_id] if bos and asked.startswith(bos) else []
        )
        # ChatML's start token also opens every turn, so there it isn't one to remove.
        self._lone_start = bos if whole.count(bos) <= 1 and bos != self.tokenizer.eos_token else ""

    def render(self, sample: Sample) -> Rendered:
        prompt = sample.prompt
        is_rendered = isinstance(prompt, str) and self.wraps_strings and self._is_rendered(prompt)
        is_chat = isinstance(prompt, list) or (
            prompt is not None and not is_rendered and (self.wraps_strings or sample.is_chat)
        )
        templated = is_chat or is_rendered
        ends = {self.tokenizer.eos_token, self._end} if templated else {self.tokenizer.eos_token}
        answers, lost_text = self._answers(sample, ends)

        if is_chat:
            messages = self._messages(sample)
            text = self._apply(messages, ask=True)
            wholes = [self._whole(messages, answer) for answer in answers]
            return Rendered(text, wholes, [], self.end_id, True, lost_text, answers)
        text = str(prompt or "")
        if is_rendered:
            wholes = [text + answer + self._before_end for answer in answers]
            start = self._template_start_ids
            return Rendered(text, wholes, start, self.end_id, True, lost_text, answers)
        text = f"{sample.system}\n\n{text}" if sample.system else text
        wholes = [text + answer for answer in answers]
        return Rendered(text, wholes, self.start_ids, self.eos_id, False, lost_text, answers)

    def last_question(self, prompt: str) -> str:
        """A rendered prompt without the template's wrapping, for showing to a person."""
        prompt = prompt.removesuffix(self._after_question)
        return prompt.rpartition(self._before_question)[2] if self._before_question else prompt

    def _is_rendered(self, prompt: str) -> bool:
        return bool(self._prompt_ending) and prompt.rstrip().endswith(self._prompt_ending)

    def _answers(self, sample: Sample, ends: set[str]) -> tuple[list[str], bool]:
        """The answers without start and end tokens of their own."""
        end = "|".join(map(re.escape, sorted(ends)))
        named = {"the chosen answer": sample.chosen, "the rejected answer": sample.rejected}
        if sample.rejected is None:
            named = {"the text" if sample.prompt is None else "the answer": sample.chosen}
        answers, lost_text = [], False
        for what, answer in named.items():
            answer = str(answer).removeprefix(self._lone_start)
            if sample.prompt is None:  # In plain text, end tokens may separate documents.
                while (bare := answer.rstrip()).endswith(self.tokenizer.eos_token):
                    answer = bare.removesuffix(self.tokenizer.eos_token)
            else:
                answer, *rest = re.split(end, answer)
                lost_text = lost_text or any(piece.strip() for piece in rest)
            if not answer.strip():
                raise SkipRow(f"{what} is {'only white space' if answer else 'empty'}")
            answers.append(answer)
        return answers, lost_text

    def _messages(self, sample: Sample) -> list[Message]:
        prompt = sample.prompt
        if not isinstance(prompt, list):
            prompt = [turn("user", str(prompt).removeprefix(self._lone_start))]
        if sample.system.strip() and prompt[0]["role"] != "system":
            return [turn("system", sample.system), *prompt]
        return prompt

    def _whole(self, messages: list[Message], answer: str) -> str:
        text = self._apply([*messages, turn("assistant", answer)], ask=False)
        if text.endswith(self._tail):
            return text.removesuffix(self._tail) + self._before_end
        place = text.rfind(self._end)  # This template's ending depends on the conversation.
        return text[:place] if place > text.rfind(answer.strip()) else text

    def _apply(self, messages: list[Message], ask: bool) -> str:
        try:
            # transformers renders in Jinja's immutable sandbox, as it will at inference.
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=self._dated_template,
                add_generation_prompt=ask,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise SkipRow(f"the chat template refused it: {first_line(error)}") from error


def _with_fixed_date(template: str) -> str:
    """The sandbox takes no functions from outside, so a macro stands in for the real clock."""
    if "strftime_now" not in template:
        return template
    codes = [f"%{code}" for code in (*"aAbBcdDeFHIjmMpSTwxXyYzZ", "-d", "-m")]
    filled = "".join(f" | replace('{code}', '{TODAY.strftime(code)}')" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}" + template


def _model_template(tokenizer: Any) -> str | None:
    template = tokenizer.chat_template
    return template.get("default") if isinstance(template, dict) else template or None


def read_template(choice: str) -> str | None:
    """The user's own template, if `data.chat_template` names a file."""
    if choice in ("auto", "none"):
        return None
    remedy = "Use auto, none or a Jinja file."
    try:
        template = Path(choice).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise OrpoError(f"data.chat_template: {first_line(error)}. {remedy}") from error
    if not template.strip():
        raise OrpoError(f"data.chat_template: {choice} is empty. {remedy}")
    return template
