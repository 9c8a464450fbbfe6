"""What the tasks that write answers share: a model that answers, its prompts, and resuming."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from orpo_exp.config.marks import Result
from orpo_exp.config.settings import Config, GenerateSettings
from orpo_exp.console import progress_bar, say
from orpo_exp.data.prompts import Prompt, Prompts, read_prompts
from orpo_exp.data.sources import find_sources
from orpo_exp.data.stream import Subset
from orpo_exp.data.template import read_template
from orpo_exp.data.tokenize import Encoder, SeparateEncoder
from orpo_exp.errors import SkipRow
from orpo_exp.evaluation.frozen import Frozen, load_frozen
from orpo_exp.evaluation.quality import describe_answer
from orpo_exp.evaluation.scores import retain_nll
from orpo_exp.hf.folder import ModelFolder, find_model
from orpo_exp.hf.weights import with_resolved_head
from orpo_exp.inference.generate import Generator, Request
from orpo_exp.losses import LossConfig
from orpo_exp.parallel import hosts
from orpo_exp.parallel.stopping import stop_if_asked
from orpo_exp.storage.identity import TOKENS, Identity, identify, refuse_changes
from orpo_exp.storage.journal import journal
from orpo_exp.storage.paths import digest_values
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.storage.summary import RowCounts, Status
from orpo_exp.tasks.inputs import load_retained
from orpo_exp.tasks.job import Job
from orpo_exp.tasks.shape import pick_max_length
from orpo_exp.tasks.templates import make_chat
from orpo_exp.training.layout import Workload, default_microbatch_tokens
from orpo_exp.training.packed.layout import PackedLayout
from orpo_exp.training.state import default_dtype

Line = dict[str, Any]


class Answerer:
    """A model with its tokenizer. Its weights are loaded when they are first needed."""

    def __init__(self, job: Job, model: ModelFolder | None = None) -> None:
        self.config, self.programs = job.config, job.shared.programs
        config, named = job.config, job.config.model
        template = read_template(config.data.chat_template)
        self.model = model = model or find_model(named.path, named.revision, named.base_path)
        as_stored = replace(config, model=replace(named, add_tokens=False))
        self.chat, _ = make_chat(as_stored, model, template)
        kind = SeparateEncoder if model.spec.encoder else Encoder
        self.encoder = kind(self.chat, pick_max_length(config, model), model.spec.vocab_size)
        self.end_ids = sorted({self.chat.end_id, self.chat.eos_id, *model.end_ids})
        self.longest = min(config.data.max_length or np.inf, model.spec.max_positions - 1)

    @cached_property
    def frozen(self) -> Frozen:
        held_as = self.config.model.lora.frozen_dtype
        return load_frozen(self.config, with_resolved_head(self.model), held_as)

    def release(self) -> None:
        """Frees the devices for the next model."""
        vars(self).pop("frozen", None)

    @property
    def fingerprint(self) -> str:
        return digest_values(
            [self.model.fingerprint, self.chat.choice == "none", self.chat.template]
        )

    def tokens_fingerprint(self, prompts: Sequence[Prompt]) -> str:
        """Of what the model is sent, where it stops, and how its answers are spelled."""
        vocabulary = sorted(self.chat.tokenizer.get_vocab().items())
        return digest_values([self.end_ids, vocabulary, *(self.ids(p).tolist() for p in prompts)])

    def generator(self, settings: GenerateSettings, seed: int) -> Generator:
        return Generator(self.programs, *self.frozen, self.end_ids, settings, seed % 2**32)

    def ids(self, prompt: Prompt) -> np.ndarray:
        ids = self.encoder.prompt_ids(prompt.sample)
        if len(ids) > self.longest:
            limit = (
                "data.max_length" if self.longest == self.config.data.max_length else "the model"
            )
            raise SkipRow(
                f"the prompt is longer than the {self.longest} tokens that {limit} allows"
            )
        if not ids or max(ids) >= self.model.spec.vocab_size:
            raise SkipRow("the prompt's tokens are not in the model's vocabulary")
        return np.array(ids, np.int32)

    def refusal(self, prompt: Prompt) -> str | None:
        try:
            self.ids(prompt)
        except SkipRow as skip:
            return str(skip)
        return None

    def answer(
        self,
        prompts: Sequence[Prompt],
        settings: GenerateSettings,
        seed: int,
        folder: RunFolder,
        name: str,
    ) -> list[list[Line]]:
        """Each prompt's answers. The folder keeps them under `name`, so none is written twice."""
        ids, samples = {p.number: self.ids(p) for p in prompts}, range(settings.samples)
        with journal(folder, f".{name}.jsonl") as (lines, add):
            done = {(line["number"], line["sample"]) for line in lines}
            requests = [Request(n, ids[n], [s for s in samples if (n, s) not in done]) for n in ids]
            left, total = sum(len(request.samples) for request in requests), len(ids) * len(samples)
            if left:
                say(f"Writing {left:,} answers with {self.model.name}.")
                generator = self.generator(settings, seed)
                with progress_bar("Answering", "answers", total=total, initial=total - left) as bar:
                    for answer in generator.answers(requests):
                        add({"number": answer.row, "sample": answer.sample, "ids": answer.ids})
                        bar.update()
                        stop_if_asked()
        found = {(line["number"], line["sample"]): line["ids"] for line in lines}
        return [
            [self._line(p, s, ids[p.number], found[p.number, s]) for s in samples] for p in prompts
        ]

    def as_trained(self, prompt: Prompt, answer: str) -> str:
        """Without the space that a template puts before an answer, and will put there again."""
        return answer if self._continues(prompt) else answer.removeprefix(self.chat.answer_lead)

    def _continues(self, prompt: Prompt) -> bool:
        is_text = isinstance(prompt.sample.prompt, str) and not prompt.sample.is_chat
        return is_text and not (self.chat.wraps_strings or self.model.spec.encoder)

    @cached_property
    def retained_text(self) -> Subset | None:
        return load_retained(self.config.data, self.encoder)

    def retained(self) -> dict[str, float]:
        if (text := self.retained_text) is None:
            return {}
        (architecture, mesh, weights), lengths = self.frozen, text.index["lengths"]
        limit = default_microbatch_tokens(mesh.devices.flat[0].platform)
        work = (LossConfig("response"), limit, Workload(lengths, lengths, len(lengths)))
        layout = PackedLayout(architecture, mesh, *work, programs=self.programs)
        return {"retain_nll": retain_nll(layout, weights, text)}

    def _line(self, prompt: Prompt, sample: int, asked: np.ndarray, ids: list[int]) -> Line:
        continues = self._continues(prompt)
        line = prompt.origin | {"sample": sample, "prompt": prompt.text}
        line |= {"messages": prompt.messages} if len(prompt.messages) > 1 else {}
        tokenizer = self.chat.tokenizer
        return line | describe_answer(tokenizer, asked.tolist(), ids, self.end_ids, continues)


def start_answering(job: Job) -> tuple[Answerer, Prompts]:
    """The model, and the prompts of `data.path` that it can take."""
    data = job.config.data
    sources = find_sources(data.path if job.data is None else job.data, data)
    answerer = Answerer(job)
    prompts = read_prompts(sources, data, answerer.chat.tokenizer.decode)
    return answerer, prompts.without(answerer.refusal)


def answers_identity(
    config: Config, prompts: Prompts, models: dict[str, Answerer], contents: Identity | None = None
) -> Identity:
    """`models` are by the key that names each. `contents` has any further fingerprints."""
    found: Identity = {key: answerer.fingerprint for key, answerer in models.items()}
    found["data.path"] = fingerprint_of(prompts)
    found[TOKENS] = digest_values(own.tokens_fingerprint(prompts.kept) for own in models.values())
    found |= contents or {}
    hosts.require_same("inputs compared", found)
    model = replace(config.model, dtype=config.model.dtype or default_dtype())
    results = [result for result in config.job_kind.results if result != Result.VERDICTS]
    return identify(replace(config, model=model), results, found)


@contextmanager
def answering(
    job: Job, folder: RunFolder, prompts: Prompts, identity: Identity, **kept: Any
) -> Iterator[None]:
    """Refuses a folder whose answers would change, and records how the job ends.

    The figures of an earlier command go from the summary, but for the fields in `kept`.
    """
    refuse_changes(folder.path, folder.summary.identity, identity)
    used, skipped = len(prompts.kept), len(prompts.skipped)
    rows = RowCounts(total=used + skipped, used=used, skipped=skipped, cut=0)
    if left_out := prompts.turns_left_out:
        kept["turns_left_out"] = left_out
    folder.start_summary(
        task=job.config.task, status=Status.RUNNING, identity=identity, rows=rows, **kept
    )
    list_skipped(folder, prompts, "skipped.jsonl")
    say(f"To resume this job: {job.resume_hint(folder.path)}")
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        folder.record_failure(error)
        raise


def fingerprint_of(prompts: Prompts) -> str:
    return digest_values((prompt.number, prompt.as_row()) for prompt in prompts.kept)


def list_skipped(folder: RunFolder, prompts: Prompts, name: str) -> None:
    folder.write_lines(name, prompts.skipped)
    say(f"Prompts: {prompts.name}, {len(prompts.kept):,} used, {len(prompts.skipped):,} skipped")
    for reason, count in Counter(line["reason"] for line in prompts.skipped).most_common(8):
        say(f"  skipped     {count:,}: {reason}")
    if prompts.turns_left_out:
        say(f"  left out    {prompts.turns_left_out:,} later turns: only the first is answered")
