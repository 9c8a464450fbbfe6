"""What every task starts with: the model's files, its tokenizer, and the checked data."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from orpo_exp.config.keys import marked
from orpo_exp.config.marks import Mark
from orpo_exp.config.settings import Config, DataSettings
from orpo_exp.console import notice, say, warn
from orpo_exp.data.cache import Corpus
from orpo_exp.data.chat import ChatFormat
from orpo_exp.data.check import (
    check_corpus,
    check_split,
    cut_rows,
    print_corpus_check,
    print_split_check,
)
from orpo_exp.data.mixture import load_sources
from orpo_exp.data.sources import Source, find_source, find_sources, split_by_name
from orpo_exp.data.stream import Subset, hold_back, split, unseen, whole
from orpo_exp.data.template import read_template
from orpo_exp.data.tokenize import Encoder, SeparateEncoder
from orpo_exp.errors import OrpoError
from orpo_exp.evaluation.examiner import Examiner
from orpo_exp.evaluation.judges import Judge
from orpo_exp.evaluation.labels import Labels, find_labels
from orpo_exp.hf.continuing import continuing
from orpo_exp.hf.folder import ModelFolder, find_model, find_model_as
from orpo_exp.hf.weights import with_resolved_head
from orpo_exp.losses import LossConfig
from orpo_exp.parallel import hosts
from orpo_exp.storage.identity import TOKENS, describe
from orpo_exp.storage.memo import Memo
from orpo_exp.storage.paths import digest_values
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.tasks.job import Job, Shared
from orpo_exp.tasks.shape import pick_max_length
from orpo_exp.tasks.templates import make_chat, missing_tokens, with_template_tokens
from orpo_exp.training.layout import Layout


@dataclass(frozen=True)
class Inputs:
    config: Config  # With `data.max_length` and `model.add_tokens` filled in.
    model: ModelFolder
    chat: ChatFormat
    added_tokens: list[int]
    corpus: Corpus
    eval_corpus: Corpus | None
    train: Subset
    eval_given: Subset  # All of the evaluation's data,
    held_out: Subset  # and the part that it scores.
    test: Subset
    retained: Subset | None

    def check(self, shared: Shared, with_split: bool = True) -> dict[str, Any]:
        """Print the data check, and return it by its fields of the summary."""
        key = digest_values(
            [self.config.data, self._data_contents(), len(self.held_out), with_split]
        )
        if key in shared.checks:
            say(f"Data: {self.corpus.name}, as checked above.")
            return shared.checks[key]
        data, weights = check_corpus(self.corpus), self.config.data.weights
        checks: dict[str, Any] = {"rows": data.rows, "data": data}
        if self.eval_corpus is not None:
            checks["eval_data"] = check_corpus(self.eval_corpus)
        if with_split:
            checks["split"] = check_split(
                self.train, self.held_out, self.test, self.eval_given, weights
            )
        shared.checks[key] = checks
        print_corpus_check(self.corpus.name, data)
        if self.eval_corpus is not None:
            print_corpus_check(f"{self.eval_corpus.name} (held out)", checks["eval_data"])
        if with_split:
            print_split_check(checks["split"])
        return checks

    def labels(self, subset: Subset) -> Labels | None:
        window, has_encoder = self.config.data.max_length or 0, self.model.spec.encoder is not None
        return find_labels(subset, self.corpus, window, has_encoder)

    def examiner(
        self, subset: Subset, layout: Layout, judge: Judge | None, reference: np.ndarray | None
    ) -> Examiner:
        about = (self.chat, self.corpus.facts, self.labels(subset))
        return Examiner(self.config, subset, *about, reference, layout, self.retained, judge)

    def scored_lengths(self, labels: Labels | None) -> list[np.ndarray]:
        """Of what an evaluation scores besides its pairs."""
        found = [] if self.retained is None else [self.retained.index["lengths"]]
        return found if labels is None else [*found, labels.longest]

    def contents(self) -> dict[str, str | None]:
        """Fingerprints of the model and the data, by the key that chooses each."""
        found = {"model.path": self.model.fingerprint, "loss.reference": None}
        if self.reference is not None:
            found["loss.reference"] = self.reference.fingerprint
        if self.retained is not None:
            found["data.retain_path"] = self.retained.corpus.fingerprint
        return found | self._data_contents()

    @cached_property
    def reference(self) -> ModelFolder | None:
        """The one that `loss.reference` names."""
        name = self.config.loss.reference
        if name is not None and not LossConfig.of(self.config.loss).needs_reference:
            raise OrpoError(
                f"loss={self.config.loss.name} has no reference model. Leave loss.reference out."
            )
        return None if name is None else find_model_as("loss.reference", name)

    def _data_contents(self) -> dict[str, str | None]:
        """Those that need no weights, which `task=inspect` must not download."""
        chat, subsets = self.chat, (self.train, self.eval_given)
        return {
            "data.path": self.corpus.fingerprint,
            "data.eval_path": None if self.eval_corpus is None else self.eval_corpus.fingerprint,
            "data.chat_template": digest_values([chat.choice == "none", chat.template]),
            TOKENS: digest_values(subset.index["example_hash"].tolist() for subset in subsets),
        }

    def start_memo(self, memo: Memo) -> Memo:
        """For all trials that start from these weights, and compute in the same way."""
        model, train = self.config.model, self.config.train
        # New LoRA factors change nothing at step 0, whatever their rank and seed.
        lora = model.lora if self.model.continued else model.lora.rank and model.lora.frozen_dtype
        how = (train.layout, train.attention, train.microbatch_tokens, self.config.mesh)
        start = (self.model.fingerprint, self.model.template_tokens, model.dtype, lora)
        return memo.of(*start, *how, self.config.loss.nll_scope)

    def require_same_on_hosts(self) -> None:
        contents = {describe(key): value for key, value in self.contents().items()}
        hosts.require_same("inputs compared", contents)

    def list_lost_rows(self, folder: RunFolder) -> None:
        for prefix, corpus in (("", self.corpus), ("eval_", self.eval_corpus)):
            if corpus is not None:
                folder.write_lines(f"{prefix}skipped.jsonl", corpus.skipped())
                folder.write_lines(f"{prefix}cut.jsonl", cut_rows(corpus))


def load_inputs(job: Job, with_eval: bool = True) -> Inputs:
    config, data = job.config, job.config.data
    # Mistyped paths are found before the model is fetched.
    template = read_template(data.chat_template)
    sources = find_sources(data.path if job.data is None else job.data, data)
    eval_data = job.eval_data if job.eval_data is not None else data.eval_path
    eval_sources: list[Source] = []
    if with_eval:
        sources, eval_sources = split_by_name(sources, data.max_rows)
    if with_eval and eval_data is not None:
        eval_sources = find_sources(eval_data, data, held_out=True)
    elif with_eval and data.eval_split:
        eval_sources += [find_source(s.name, data, held_out=True) for s in sources if s.has_splits]

    model = find_model(config.model.path, config.model.revision, config.model.base_path)
    max_length, has_weights = pick_max_length(config, model), config.job_kind.needs_devices
    needs_pairs = LossConfig.of(config.loss).needs_pairs

    def tokenise(add_tokens: bool) -> tuple[Config, list[int], Encoder, Corpus]:
        own = replace(config, model=replace(config.model, add_tokens=add_tokens))
        chat, added = make_chat(own, model, template)
        vocab_size = max([model.spec.vocab_size, *(token + 1 for token in added)])
        encoder = (SeparateEncoder if model.spec.encoder else Encoder)(chat, max_length, vocab_size)
        return own, added, encoder, load_sources(sources, encoder, data, needs_pairs)

    asked, lack = config.model.add_tokens, None
    filled, added, encoder, corpus = tokenise(bool(asked))
    if not asked and corpus.facts.used_template and with_eval and not model.spec.encoder:
        lack = missing_tokens(config, model, encoder.chat)
    if lack and asked is None:
        notice(f"{lack}, so model.add_tokens is on.")
        filled, added, encoder, corpus = tokenise(add_tokens=True)
    elif lack:
        warn(f"{lack}. With model.add_tokens=false, it may never learn to stop.")
    config, chat = filled, encoder.chat
    if added:
        notice(f"{', '.join(chat.tokenizer.convert_ids_to_tokens(added))} were added as tokens.")

    eval_corpus = load_sources(eval_sources, encoder, data, needs_pairs) if eval_sources else None
    retained = load_retained(data, encoder)
    if eval_corpus is None:
        train, held_out = split(corpus, data.eval_fraction)
    else:
        train, held_out = whole(corpus), whole(eval_corpus)
    train, test = hold_back(train, held_out, data.test_fraction)

    model = with_resolved_head(model) if has_weights else model
    model, lora = with_template_tokens(config, model, chat, added, has_weights), config.model.lora
    if config.task == "train" and (adapter := model.adapter):
        model, lora = continuing(model, lora)
        merged = f"is merged into its base. model.lora.rank={adapter.rank} would train it on"
        notice(f"the adapter {model.name} {'trains on' if model.continued else merged}.")
    config = replace(
        config, data=replace(data, max_length=max_length), model=replace(config.model, lora=lora)
    )
    subsets = (train, held_out, unseen(held_out, train), test, retained)
    return Inputs(config, model, chat, added, corpus, eval_corpus, *subsets)


def load_retained(data: DataSettings, encoder: Encoder) -> Subset | None:
    """The text of `data.retain_path`. The keys that describe `data.path` don't apply to it."""
    if data.retain_path is None:
        return None
    plain = replace(for_other_data(data), encoding=data.encoding)
    try:
        corpus = load_sources(find_sources(data.retain_path, plain), encoder, plain, False)
    except OrpoError as error:
        raise OrpoError(str(error).replace("data.path", "data.retain_path")) from error
    print_corpus_check(f"{corpus.name} (to retain)", check_corpus(corpus))
    return whole(corpus)


def for_other_data(data: DataSettings) -> DataSettings:
    """Without what describes the files of `data.path`."""
    defaults = {item.name: item.default for item in fields(DataSettings)}
    names = {key.split(".")[1] for key in marked(Mark.OF_DATA_PATH)}
    unset: dict[str, Any] = {name: defaults[name] for name in names - {"eval_path"}}
    return replace(data, eval_path=None, **unset)
