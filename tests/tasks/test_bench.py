"""`task=bench`, on a machine that has little installed and no network."""

import json
import subprocess
import sys

import pytest

from orpo_exp.errors import OrpoError
from orpo_exp.kernels import attention
from tests import tiny
from tests.helpers import environment, run

pytestmark = pytest.mark.slow

ABSENT = (
    "datasets wandb wandb_workspaces optuna matplotlib pandas pyarrow xxhash gcsfs tensorboardX "
    "charset_normalizer jaxtyping"
)


def test_it_needs_no_weights_and_few_libraries(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIGS["gemma2"]))
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))\n"
        "from orpo_exp.cli.main import main; sys.exit(main())"
    )
    words = ["task=bench", f"model.path={tmp_path}", f"run_dir={tmp_path / 'run'}"]
    typed = [sys.executable, "-c", code, *words, "train.batch_size=4"]
    subprocess.run(typed, env=environment(HF_HUB_OFFLINE="1"), check=True)
    found = json.loads((tmp_path / "run" / "bench.json").read_text())
    assert (found["devices"], found["attention"]) == (1, "tiled")
    assert 0 < found["attention_gap"] < 1e-5
    assert min(found[key] for key in ("tokens_per_second", "mfu", "peak_gib")) > 0


def test_a_wrong_kernel_is_caught(model, tmp_path, monkeypatch):
    tiled = attention.tiled_attention

    def forgets_the_window(query, key, value, mask, *rest):
        return tiled(query, key, value, mask._replace(window=None), *rest)

    monkeypatch.setattr(attention, "tiled_attention", forgets_the_window)
    with pytest.raises(OrpoError, match="away from plain attention"):
        run(tmp_path, model, "unused", "task=bench")


def test_a_kernel_that_this_device_lacks_is_refused(model, tmp_path):
    with pytest.raises(OrpoError, match=r"train\.attention=fused.*cpu"):
        run(tmp_path, model, "unused", "task=bench train.attention=fused")
