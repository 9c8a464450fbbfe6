"""The course of an online run: its prompts, its judge and its reference model."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from orpo_exp.config.settings import Config
from orpo_exp.console import say
from orpo_exp.data.prompts import Prompt, read_prompts
from orpo_exp.data.sources import find_sources
from orpo_exp.data.stream import permutation
from orpo_exp.data.template import read_template
from orpo_exp.errors import OrpoError
from orpo_exp.evaluation.judges.find import judge_identity
from orpo_exp.jobs.answering import Answerer, fingerprint_of, list_skipped
from orpo_exp.jobs.duels import Duels
from orpo_exp.jobs.final_scores import write_scores
from orpo_exp.jobs.job import Job
from orpo_exp.jobs.judging import judge_for
from orpo_exp.jobs.prompt_split import split_prompts
from orpo_exp.jobs.recording import open_run
from orpo_exp.jobs.reference_model import load_reference, named_reference
from orpo_exp.jobs.running import Course
from orpo_exp.jobs.starting import open_start, ready_to_train, with_needed_tokens
from orpo_exp.jobs.templates import base_writer
from orpo_exp.losses import LossConfig
from orpo_exp.parallel import hosts
from orpo_exp.parallel.mesh import make_mesh
from orpo_exp.reporting.write import write_run_report
from orpo_exp.storage.identity import TOKENS, Identity, changed_keys, code_key, identify
from orpo_exp.storage.memo import NO_MEMO
from orpo_exp.storage.paths import digest_values
from orpo_exp.storage.run_folder import SAMPLES_FILE, TEST_FILE, RunFolder
from orpo_exp.storage.summary import RowCounts, Split
from orpo_exp.training.checkpoint import Checkpoints
from orpo_exp.training.layout import Layout
from orpo_exp.training.loop import Steps
from orpo_exp.training.reference import Reference
from orpo_exp.training.setup import check_loss, make_layout, with_run_defaults
from orpo_exp.training.trainer import Trainer
from orpo_exp.training.workload import Workload
from orpo_exp.trees.example import MAX_ANSWERS, Example
from orpo_exp.types import Weights


class OnlineCourse(Course):
    def __init__(
        self, job: Job, folder: RunFolder, make_steps: Callable[["OnlineCourse", Trainer], Steps]
    ) -> None:
        self.job, self.folder, self._make_steps = job, folder, make_steps
        config, data = job.config, job.config.data
        _check(config)
        sources = find_sources(data.path if job.data is None else job.data, data)
        start = open_start(config, template := read_template(data.chat_template))
        prompts = read_prompts(sources, data, start.encoder.chat.tokenizer.decode)
        is_chat = any(prompt.sample.is_chat for prompt in prompts.kept)
        self._uses_template = is_chat or start.encoder.chat.wraps_strings
        if self._uses_template:
            start = with_needed_tokens(config, start, template)
        self._start = start = ready_to_train(start)
        config = with_run_defaults(start.config, start.model, not folder.summary.is_training_run)
        self.config, self.model, self.chat = config, start.model, start.encoder.chat
        self.answerer = Answerer(replace(job, config=config), start=start)
        self.split = split_prompts(job, self.answerer, prompts.without(self.answerer.refusal))
        self.has_held_out, self.has_test = (bool(own.kept) for own in self.split[1:])
        if data.test_fraction and not self.has_test:
            raise OrpoError(f"data.test_fraction holds back no prompt of {prompts.name}. Raise it.")
        self._steps_per_epoch = -(-len(self.split.trained.kept) // config.train.batch_size)
        self.total_steps = config.train.steps or math.ceil(
            config.train.epochs * self._steps_per_epoch
        )
        judge = judge_for(job, *(own for own in self.split if own.kept))
        assert judge is not None
        self.judge, self.start_memo = judge, NO_MEMO
        self.identity = self._identity()

    def prompts_of(self, step: int) -> list[Prompt]:
        """A pure function of the data, the seed and the step, as a file's batches are."""
        prompts, train = self.split.trained.kept, self.config.train
        epoch, batch = divmod(step - 1, self._steps_per_epoch)
        order = np.arange(len(prompts))
        if self.config.data.shuffle:
            order = permutation(len(prompts), train.seed, epoch)
        return [prompts[at] for at in order[batch * train.batch_size :][: train.batch_size]]

    @cached_property
    def layout(self) -> Layout:
        """For groups whose answers all run to `generate.max_tokens`."""
        config, asked = self.config, list(map(self.answerer.ids, self.split.trained.kept))
        count, size = config.generate.samples, config.generate.max_tokens
        lengths = np.array([(len(ids), size, (count - 1) * size) for ids in asked])
        answers = [np.full(size, sample) for sample in range(count)]
        workload = Workload(
            trained=lengths,
            scored=lengths,
            batch_size=min(config.train.batch_size, len(asked)),
            examples=lambda places: [
                Example.rated(asked[at], answers, range(count)) for at in places
            ],
            most_answers=count,
            is_plain=False,
            is_guess=True,
        )
        mesh = make_mesh(**asdict(config.mesh))
        return make_layout(config, self.model, mesh, workload, self.job.shared.programs)

    def check_data(self) -> dict[str, Any]:
        trained, held_out, test = (len(own.kept) for own in self.split)
        say(f"Prompts: {trained:,} to train on, {held_out:,} held out, {test:,} for the test")
        skipped = len(self.split.trained.skipped)
        used = trained + test + held_out * (self.split.held_out.name == "held out")
        rows = RowCounts(total=used + skipped, used=used, skipped=skipped, cut=0)
        return {"rows": rows, "split": Split(train=trained, eval=held_out, test=test)}

    def load_judge(self) -> None:
        """It is loaded already, since what it reads of the rows is a part of the identity."""

    def open(self, **fields: Any) -> None:
        config, chat = self.config, self.chat
        write_base = base_writer(
            self.model,
            chat,
            self._start.added_tokens,
            template_args=config.data.template_args,
            used_template=self._uses_template,
            data_end_ids=[chat.end_id if self._uses_template else chat.eos_id],
        )
        steps = range(min(self.total_steps, self._steps_per_epoch), 0, -1)
        first_steps = {prompt.hash: step for step in steps for prompt in self.prompts_of(step)}
        fields["identity"] |= judge_identity(config)
        fields |= {"total_steps": self.total_steps, "held_out": fingerprint_of(self.split.held_out)}
        open_run(self.job, self.folder, config, self.model, first_steps, write_base, **fields)
        for prompts, name in zip(self.split, ("skipped.jsonl", "eval_skipped.jsonl"), strict=False):
            if prompts.skipped or prompts.turns_left_out:
                list_skipped(self.folder, prompts, name)

    def reference(self, start: Callable[[], Weights]) -> Reference:
        """It stays on the devices. With LoRA it shares the trainer's frozen weights."""
        layout, (_, model, encoder, _) = self.layout, self._start
        if (other := named_reference(self.config)) is not None:
            loaded = load_reference(other, model, encoder.chat, encoder.max_length, layout)
            return Reference(lambda: loaded, remembers=False)
        params = jax.tree.map(jnp.copy, start()[0])  # A step consumes the trainer's own.
        return Reference(lambda: (layout.scorer, (params, {})), remembers=False)

    def steps(self, trainer: Trainer) -> Steps:
        return self._make_steps(self, trainer)

    def evaluator(self) -> Duels:
        with hosts.together("answers read"):
            lines = [x for x in self.folder.read_lines(SAMPLES_FILE) if x["step"] == 0]
        return Duels(self.config, self.answerer, self.split.held_out.kept, self.judge, lines)

    def conclude(self, step: int) -> None:
        last = self.folder.summary.eval
        self.folder.update_summary(**{name: x for name, x in last.items() if "win_rate" in name})

    def score_test_set(self) -> None:
        folder, layout, exported = self.folder, self.layout, self.folder.summary.export
        assert exported is not None
        duels = Duels(self.config, self.answerer, self.split.test.kept, self.judge, [])
        with hosts.together("tested"):
            params, frozen = self.start_weights()
            before = duels.measure(Trainer(self.config, layout, (params, frozen)), 0)
            checkpoints = Checkpoints(folder.checkpoints, layout.programs)
            del params  # So that one model is held at a time.
            params = checkpoints.restore_params(exported.step, layout.abstract_state().params)
            after = duels.measure(Trainer(self.config, layout, (params, frozen)), exported.step)
        folder.update_summary(test=write_scores(folder, TEST_FILE, exported.step, before, after))
        if hosts.is_main():
            write_run_report(folder)

    def _identity(self) -> Identity:
        config, answerer, (trained, held_out, _) = self.config, self.answerer, self.split
        contents: Identity = {"model.path": answerer.fingerprint, "loss.reference": None}
        for key, prompts in (("data.path", trained), ("data.eval_path", held_out)):
            cells = self.judge.cells_read([p.cells for p in prompts.kept]) if prompts.kept else []
            contents[key] = digest_values([fingerprint_of(prompts), cells])
        contents[TOKENS] = answerer.tokens_fingerprint(trained.kept)
        if (text := answerer.retained_text) is not None:
            contents["data.retain_path"] = text.corpus.fingerprint
        if (other := named_reference(config)) is not None:
            contents["loss.reference"] = other.fingerprint
        hosts.require_same("inputs compared", contents)
        identity = identify(config, config.job_kind.results, contents) | judge_identity(config)
        if is_judge_mended(self.folder, config):
            del identity[code_key("judge.name")]
        return identity


def is_judge_mended(folder: RunFolder, config: Config) -> bool:
    """Its code failed, and has changed since."""
    judge = judge_identity(config)
    stored = {key: x for key, x in folder.summary.identity.items() if key in judge}
    has_failed = (folder.summary.error or "").startswith("judge.name=")
    return has_failed and changed_keys(stored, judge) == [code_key("judge.name")]


def _check(config: Config) -> None:
    check_loss(config)
    if config.generate.samples > MAX_ANSWERS:
        raise OrpoError(f"generate.samples is over the limit of {MAX_ANSWERS} answers. Lower it.")
    columns = config.data.columns
    unused = {
        "data.weights": config.data.weights,
        "data.columns.weight": columns.weight,
        "data.columns.margin": columns.margin,
        "a loss's NEEDS_COLUMNS": LossConfig.of(config.loss).needs.columns,
    }
    for name in (name for name, is_set in unused.items() if is_set):
        raise OrpoError(
            f"task=online has no use for {name}: the judge rates answers. Leave it out."
        )
