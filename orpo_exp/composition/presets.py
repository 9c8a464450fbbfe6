"""The presets in `conf/`."""

from orpo_exp.storage.paths import conf_folder

# The keys of `hydra.sweeper` as a single job has them, and must have them.
UNSWEPT = {
    "params": None,
    "trials": None,
    "halving": None,
    "rank_by": None,
    "keep": "all",
}


def preset_groups() -> list[str]:
    return sorted(p.name for p in conf_folder().iterdir() if p.is_dir() and p.name != "hydra")


def preset_names(group: str) -> list[str]:
    return sorted(file.stem for file in (conf_folder() / group).glob("*.yaml"))
