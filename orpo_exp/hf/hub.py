"""Uploads an export to the Hugging Face hub."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orpo_exp.config.settings import ExportSettings
from orpo_exp.errors import OrpoError, first_line
from orpo_exp.storage.ownership import DRAFT, EXPORTED
from orpo_exp.storage.paths import copy_files, in_bucket
from orpo_exp.storage.run_folder import PROMPTS_FILE

# An earlier upload's, which would otherwise be loaded in place of ours, or beside them.
_STALE = [*EXPORTED, "adapter/*"]
# Hashes of the prompts would let anyone test whether a text was trained on.
_KEPT_BACK = [f"*{PROMPTS_FILE}", f"{DRAFT}/*"]


def open_repo(settings: ExportSettings) -> str:
    """Creates it, or checks that it may be written. Gives its full name."""
    with _hub(settings, "") as api:
        name = api.create_repo(
            settings.hub_repo, private=settings.hub_private, exist_ok=True
        ).repo_id
        api.auth_check(name, write=True)  # A repository that exists is no proof of that.
        is_private = api.model_info(name).private
    if settings.hub_private and not is_private:
        raise OrpoError(
            f"export.hub_repo={name} exists and is public. To publish there, add "
            "export.hub_private=false. Or name another."
        )
    return name


def upload(export: Path, settings: ExportSettings, step: int) -> str:
    """One commit. Gives the repository's address."""
    name = open_repo(settings)
    again = " The export is whole, and task=export with this run_dir uploads it again."
    with _hub(settings, again) as api, tempfile.TemporaryDirectory() as scratch:
        if in_bucket(export):
            copy_files(export, Path(scratch))
            if (export / "adapter").exists():
                (Path(scratch) / "adapter").mkdir()
                copy_files(export / "adapter", Path(scratch) / "adapter")
        api.upload_folder(
            repo_id=name,
            folder_path=scratch if in_bucket(export) else export,
            commit_message=f"Upload step {step} with orpo-exp",
            delete_patterns=_STALE,
            ignore_patterns=_KEPT_BACK,
        )
        return f"{api.endpoint}/{name}"


@contextmanager
def _hub(settings: ExportSettings, more: str) -> Iterator[Any]:
    from huggingface_hub import HfApi

    try:
        yield HfApi()
    except Exception as error:  # The hub's client and its HTTP library share no base class.
        raise OrpoError(
            f"export.hub_repo={settings.hub_repo}: the hub refused it ({first_line(error)}). Check "
            f"the name and the network, and run `hf auth login` with a token that can write.{more}"
        ) from error
