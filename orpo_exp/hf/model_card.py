"""An export's model card, and the chain of runs that it records."""

from typing import Any

from orpo_exp.hf.folder import ModelFolder
from orpo_exp.storage.run_folder import RunFolder

LINEAGE_FILE = "lineage.json"


def earlier_stages(model: ModelFolder) -> list[dict[str, Any]]:
    """The runs behind a model that is itself an export."""
    return model.read(LINEAGE_FILE)["stages"] if (model.path / LINEAGE_FILE).is_file() else []


def lineage(folder: RunFolder, step: int) -> list[dict[str, Any]]:
    """Every run from the first weights to this checkpoint, oldest first."""
    config, summary, evaluations = folder.read_config(), folder.summary, folder.evaluations()
    stage = {
        "start": summary.model.as_dict(),
        "data": config["data"]["path"],
        "template_args": config["data"].get("template_args", {}),
        "examples": summary.split.train,
        "steps": step,
        "batch_size": config["train"]["batch_size"],
        "lora_rank": config["model"]["lora"]["rank"],
        "loss": config["loss"],
        "optim": config["optim"],
        "before": evaluations.get(0, {}),
        "after": evaluations.get(step, {}),
    }
    return [*summary.earlier_stages, stage]


def model_card(stages: list[dict[str, Any]], is_encoder_decoder: bool) -> str:
    from huggingface_hub import ModelCardData

    origin, losses = stages[0]["start"], [stage["loss"]["name"] for stage in stages]
    header = ModelCardData(
        library_name="transformers",
        pipeline_tag=None if is_encoder_decoder else "text-generation",
        base_model=origin["path"] if origin["commit"] else None,
        tags=[*losses, "orpo-exp"],
    )
    loader = "AutoModelForSeq2SeqLM" if is_encoder_decoder else "AutoModelForCausalLM"
    parts = [
        f"---\n{header.to_yaml()}\n---",
        "# A model tuned with orpo-exp",
        " → ".join([f"`{origin['path']}`", *losses]),
        f"Load this folder with transformers' `{loader}` and `AutoTokenizer`. "
        "The licences of the starting weights and of the data apply.",
        *(_describe(number, stage) for number, stage in enumerate(stages, 1)),
    ]
    return "\n\n".join(parts) + "\n"


def _describe(number: int, stage: dict[str, Any]) -> str:
    start, loss, optim = stage["start"], stage["loss"], stage["optim"]
    rank = stage["lora_rank"]
    settings = {
        "Starting weights": f"`{start['path']}` ({start['commit'] or start['fingerprint']})",
        "Data": f"`{stage['data']}`, {stage['examples']} examples",
        "Trained": f"LoRA of rank {rank}" if rank else "Every weight",
        "Loss": ", ".join(f"{key} {value}" for key, value in loss.items() if key != "name"),
        "Steps": f"{stage['steps']}, of {stage['batch_size']} examples each",
        "Optimiser": optim.get("name", "adamw"),
        "Learning rate": f"{optim['lr']}, {optim['schedule']}",
    }
    for name, title in (
        ("pair_accuracy", "Held-out accuracy"),
        ("classification_accuracy", "Held-out classification accuracy"),
        ("loss", "Held-out loss"),
    ):
        before, after = stage["before"].get(name), stage["after"].get(name)
        if before is not None and after is not None:
            settings[title] = f"{before:.3f} before, {after:.3f} after"
    if stage.get("template_args"):
        settings["Template arguments, to pass at inference too"] = f"`{stage['template_args']}`"
    cells = {name: " ".join(value.split()).replace("|", "\\|") for name, value in settings.items()}
    table = "\n".join(f"| {name} | {value} |" for name, value in cells.items())
    return f"## Stage {number}: {loss['name']}\n\n| | |\n|---|---|\n{table}"
