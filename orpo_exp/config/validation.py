"""From plain dicts to a `Config`. pydantic checks them, and this words its refusals."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from orpo_exp.config.settings import ANSWER_TASKS, OPEN_GROUPS, PAIRING_TASKS, Config
from orpo_exp.errors import OrpoError, did_you_mean

# By pydantic's type of error.
_WANTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "string_type": "text",
    "string_too_short": "text that is not empty",
    "tuple_type": "a list, such as [3,1]",
    "dict_type": "a group of keys",
    "literal_error": "one of {expected}",
    "greater_than": "a number above {gt:g}",
    "greater_than_equal": "a number that is at least {ge:g}",
    "less_than": "a number below {lt:g}",
    "less_than_equal": "a number that is at most {le:g}",
}
# What TRL, PEFT and EasyDeL call our keys.
_THEIR_NAMES = {
    "model.path": "model_name_or_path",
    "model.dtype": "bf16 torch_dtype",
    "model.lora.rank": "r lora_r",
    "model.lora.alpha": "lora_alpha",
    "model.lora.targets": "target_modules lora_target_modules",
    "data.path": "dataset_name",
    "data.template_args": "chat_template_kwargs",
    "export.hub_repo": "hub_model_id push_to_hub",
    "data.max_length": "max_prompt_length max_completion_length",
    "loss.name": "loss_type",
    "optim.name": "optimizer",
    "optim.lr": "learning_rate",
    "optim.schedule": "lr_scheduler_type scheduler",
    "optim.clip_norm": "max_grad_norm clip_grad",
    "optim.b1": "adam_beta1 beta1",
    "optim.b2": "adam_beta2 beta2",
    "optim.eps": "adam_epsilon",
    "train.steps": "max_steps max_training_steps",
    "train.epochs": "num_train_epochs",
    "train.batch_size": "per_device_train_batch_size total_batch_size gradient_accumulation_steps",
    "train.remat": "gradient_checkpointing",
    "train.eval_every": "eval_steps evaluation_steps",
    "train.checkpoint_every": "save_steps",
    "train.keep_checkpoints": "save_total_limit",
    "train.patience": "early_stopping_patience",
    "tracker.kind": "report_to use_wandb",
    "run_dir": "output_dir save_directory resume_from_checkpoint resume_if_possible",
}


def parse_config(tree: dict[str, Any]) -> Config:
    """Whatever can be refused without a file, a download or an import is refused here."""
    grouped = {group: _with_options(tree.get(group), own) for group, own in OPEN_GROUPS.items()}
    grouped["generate"] = _for_task(tree.get("generate"), tree.get("task"))
    try:
        return TypeAdapter(Config).validate_python(tree | grouped)
    except ValidationError as error:
        raise _refusal(error.errors()) from None


def known_keys(kind: Any = Config, prefix: str = "") -> Iterator[str]:
    for item in fields(kind):
        if is_dataclass(item.type):
            yield from known_keys(item.type, f"{prefix}{item.name}.")
        elif item.name != "options":
            yield prefix + item.name


def suggest_key(key: str, more: Iterable[str] = ()) -> str:
    """A sentence to append, or nothing. `more` are keys besides those that every job has."""
    known = [other for other in (*known_keys(), *more) if other != key]
    last = key.rpartition(".")[2]
    ours = [ours for ours, theirs in _THEIR_NAMES.items() if last in theirs.split()]
    ours = ours or [other for other in known if other.rpartition(".")[2] == last]
    return f" Did you mean {' or '.join(ours)}?" if ours else did_you_mean(key, known)


def unknown_key(key: str, more: Iterable[str] = ()) -> OrpoError:
    return OrpoError(f"There is no key {key}.{suggest_key(key, more)} --help lists the keys.")


def _with_options(group: Any, own: set[str]) -> Any:
    if not isinstance(group, dict):
        return group
    options = {key: value for key, value in group.items() if key not in own}
    return {key: value for key, value in group.items() if key in own} | {"options": options}


def _for_task(group: Any, task: Any) -> Any:
    """Fills in the generation settings that were left null."""
    if not isinstance(group, dict):
        return group
    found = {"max_tokens": 256} if task in ANSWER_TASKS else {}
    found |= {"samples": 4} if task in PAIRING_TASKS else {}
    found |= {key: value for key, value in group.items() if value is not None}
    several = task in ("generate", *PAIRING_TASKS) and found.get("samples", 1) != 1
    return {"temperature": float(several)} | found


def _refusal(faults: list[Any]) -> OrpoError:
    first = faults[0]
    key = ".".join(map(str, first["loc"]))
    if isinstance(ours := first.get("ctx", {}).get("error"), OrpoError):
        return ours
    if first["type"] in ("unexpected_keyword_argument", "invalid_key"):
        return unknown_key(key)
    if first["type"] == "missing":
        return OrpoError(f"{key} is missing. Set it; --help says what it means.")
    if first["type"] == "dataclass_type":
        example = next(known for known in known_keys() if known.startswith(f"{key}."))
        return OrpoError(f"{key} is a group of keys. Set one of them, such as {example}.")
    # A key that takes several kinds of value has a fault for each, below its own place.
    key = next((known for known in known_keys() if f"{key}.".startswith(f"{known}.")), key)
    wanted = ", or ".join(
        _WANTED.get(fault["type"], "another value").format(**fault.get("ctx", {}))
        for fault in faults
        if f"{'.'.join(map(str, fault['loc']))}.".startswith(f"{key}.")
    )
    wanted = wanted.replace("' or '", ", ").replace("'", "")
    shown = "null" if first["input"] is None else first["input"]
    return OrpoError(f"{key}={shown} is not valid. Use {wanted}.")
