"""From a sample to the texts that the model will see, through one chat template."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from orpo_exp.data.dialogue import Answer, Dialogue, continue_reasoning
from orpo_exp.data.rows import Message, Sample
from orpo_exp.data.template import ANSWER, QUESTION, Template, model_template
from orpo_exp.data.tools import tool_names
from orpo_exp.data.turns import turn
from orpo_exp.errors import OrpoError, SkipRow

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


LOST_TEXT = "had more after an answer's end token, which was dropped"


class Rendered(NamedTuple):
    prompt: str
    wholes: list[str]  # The prompt with each answer, up to but not including the end token.
    start_ids: list[int]  # What must come first, unless the text already begins with it.
    end_ids: list[int]  # Of each answer. A tool call may have its own.
    used_template: bool
    notes: list[str]  # What the data check should count.
    answers: list[Answer]  # Alone, and without end tokens.


class ChatFormat:
    """A tokenizer's and a template's rules for starts, turns and ends, learnt by trying them."""

    def __init__(
        self,
        tokenizer: Any,
        choice: str,
        own_template: str | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        """`choice` is "auto", "none", or the file that `own_template` was read from."""
        self.tokenizer = tokenizer
        self.choice = choice
        if tokenizer.eos_token_id is None:
            raise OrpoError("The tokenizer has no end token. Set eos_token in its config file.")
        self.eos_id: int = tokenizer.eos_token_id
        self.bos_id: int | None = tokenizer.bos_token_id
        first = tokenizer("a")["input_ids"][:1]
        self.start_ids: list[int] = first if first == [self.bos_id] else []

        template = own_template or model_template(tokenizer)
        self.is_built_in = template is None
        self.wraps_strings = template is not None and choice != "none"
        self.template = template or ("{{ bos_token }}" if self.start_ids else "") + PLAIN_TEMPLATE
        self.renderer = Template(tokenizer, self.template, arguments or {})
        try:
            self._probe()
        except SkipRow as error:
            raise OrpoError(
                f"data.chat_template={choice}: on a plain question and answer, {error}. "
                "Set data.chat_template to a working Jinja file."
            ) from error

    def _probe(self) -> None:
        question = [turn("user", QUESTION)]
        asked = self.renderer.render(question, ask=True)
        whole = self.renderer.render([*question, turn("assistant", ANSWER)], ask=False)
        if ANSWER not in whole or QUESTION not in asked:
            raise SkipRow("the chat template leaves out a message's content")
        self._tail = whole.rpartition(ANSWER)[2]
        added = self.tokenizer.added_tokens_decoder.values()
        specials = {*self.tokenizer.all_special_tokens, *(t.content for t in added if t.special)}
        self._specials = sorted(filter(None, specials), key=len, reverse=True)
        found = [(self._tail.find(s), -len(s), s) for s in specials if s and s in self._tail]
        place, _, self._end = min(found, default=(0, 0, self.tokenizer.eos_token))
        self._before_end = self._tail[:place]
        self.end_id: int = self.tokenizer.convert_tokens_to_ids(self._end)

        before, _, self._after_question = asked.rpartition(QUESTION)
        self._before_question = before[before.rfind(self._end) :] if self._end in before else before
        unasked = self.renderer.render(question, ask=False)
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
        wants_chat = self.wraps_strings or sample.is_chat or bool(sample.tools)
        is_chat = isinstance(prompt, list) or (
            prompt is not None and not is_rendered and wants_chat
        )
        templated = is_chat or is_rendered
        ends = {self.tokenizer.eos_token, self._end} if templated else {self.tokenizer.eos_token}
        answers, notes = self._answers(sample, ends)

        if is_chat:
            arguments = (sample.template_args or {}) | (
                {"tools": sample.tools} if sample.tools else {}
            )
            dialogue = Dialogue(self.renderer, self._messages(sample), **arguments)
            ended = [self._ended(dialogue.continued(answer), answer) for answer in answers]
            wholes, end_ids = [dialogue.prompt + text for text, _ in ended], [n for _, n in ended]
            return Rendered(
                dialogue.prompt, wholes, [], end_ids, True, notes + dialogue.notes, answers
            )
        text = str(prompt or "")
        if is_rendered:
            if any(a.tool_calls for a in answers) or any(
                n not in text for n in tool_names(sample.tools)
            ):
                raise SkipRow(
                    "the row has tools, but its prompt is already rendered; give messages"
                )
            wholes = [text + continue_reasoning(text, a, notes) + self._before_end for a in answers]
            start, end_ids = self._template_start_ids, [self.end_id] * len(answers)
            return Rendered(text, wholes, start, end_ids, True, notes, answers)
        text = f"{sample.system}\n\n{text}" if sample.system else text
        wholes, end_ids = [text + answer.text for answer in answers], [self.eos_id] * len(answers)
        return Rendered(text, wholes, self.start_ids, end_ids, False, notes, answers)

    def missing_markers(self) -> list[str]:
        """The template's markers that the tokenizer would spell in pieces."""
        markers = self.renderer.markers()
        return [
            m
            for m in markers
            if m not in self.tokenizer.get_added_vocab() and len(self.tokenizer.tokenize(m)) > 1
        ]

    def last_question(self, prompt: str) -> str:
        """A rendered prompt without the template's wrapping, for showing to a person."""
        prompt = prompt.removesuffix(self._after_question)
        return prompt.rpartition(self._before_question)[2] if self._before_question else prompt

    def _is_rendered(self, prompt: str) -> bool:
        return bool(self._prompt_ending) and prompt.rstrip().endswith(self._prompt_ending)

    def _answers(self, sample: Sample, ends: set[str]) -> tuple[list[Answer], list[str]]:
        """The answers without start and end tokens of their own."""
        end = "|".join(map(re.escape, sorted(ends)))
        named = {"the chosen answer": sample.chosen, "the rejected answer": sample.rejected}
        if sample.rejected is None:
            named = {"the text" if sample.prompt is None else "the answer": sample.chosen}
        answers, lost_text = [], False
        for (what, answer), extra in zip(named.items(), sample.extras or ({}, {}), strict=False):
            answer = str(answer).removeprefix(self._lone_start)
            if sample.prompt is None:  # In plain text, end tokens may separate documents.
                while (bare := answer.rstrip()).endswith(self.tokenizer.eos_token):
                    answer = bare.removesuffix(self.tokenizer.eos_token)
            else:
                answer, *rest = re.split(end, answer)
                lost_text = lost_text or any(piece.strip() for piece in rest)
            if re.search(end, extra.get("reasoning", "")):
                raise SkipRow(f"the reasoning of {what} holds an end token")
            if not (answer.strip() or any(extra.values())):
                raise SkipRow(f"{what} is {'only white space' if answer else 'empty'}")
            answers.append(Answer(answer, **extra))
        return answers, [LOST_TEXT] * lost_text

    def _messages(self, sample: Sample) -> list[Message]:
        prompt = sample.prompt
        if not isinstance(prompt, list):
            prompt = [turn("user", str(prompt).removeprefix(self._lone_start))]
        if sample.system.strip() and prompt[0]["role"] != "system":
            return [turn("system", sample.system), *prompt]
        return prompt

    def _ended(self, text: str, answer: Answer) -> tuple[str, int]:
        """A continuation up to its end token, and that token."""
        if answer.tool_calls and not text.endswith(self._tail or self._end):
            bare = text.rstrip()
            if own := next((s for s in self._specials if bare.endswith(s)), None):
                return bare.removesuffix(own), self.tokenizer.convert_tokens_to_ids(own)
        if text.endswith(self._tail):
            return text.removesuffix(self._tail) + self._before_end, self.end_id
        place = text.rfind(self._end)  # This template's ending depends on the conversation.
        is_after = place > (text.rfind(answer.text.strip()) if answer.text.strip() else 0)
        return text[:place] if is_after else text, self.end_id
