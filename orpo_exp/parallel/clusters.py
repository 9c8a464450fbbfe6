"""What Slurm's and the TPU platforms' variables say about this process."""

import re
from collections.abc import Mapping


def slurm_gpus(variables: Mapping[str, str]) -> list[int]:
    """This task's share of the GPUs that it sees. JAX would take one, by the task's number."""
    visible = variables.get("CUDA_VISIBLE_DEVICES", "")
    seen = len(visible.split(",")) if visible else int(variables.get("SLURM_GPUS_ON_NODE") or 0)
    listed = variables.get("SLURM_STEP_TASKS_PER_NODE") or variables.get(
        "SLURM_TASKS_PER_NODE", "1"
    )
    counts = [
        int(n)
        for n, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
        for _ in range(int(times or 1))
    ]
    tasks = counts[min(int(variables.get("SLURM_NODEID") or 0), len(counts) - 1)]
    each = int(variables.get("SLURM_GPUS_PER_TASK", "0").rpartition(":")[2] or 0)
    on_node = int(variables.get("SLURM_GPUS_ON_NODE") or 0)
    if seen == each or seen < max(tasks, on_node):  # Slurm has shown this task only its own.
        return list(range(seen))
    each = each or seen // tasks
    first = int(variables.get("SLURM_LOCALID") or 0) * each
    return list(range(first, first + each))


def is_lone_tpu_worker(variables: Mapping[str, str]) -> bool:
    """Kaggle names its one worker "local", which JAX would try to reach for five minutes."""
    workers = variables.get("TPU_PROCESS_ADDRESSES") or variables.get("TPU_WORKER_HOSTNAMES")
    has_slices = int(variables.get("MEGASCALE_NUM_SLICES") or 1) > 1
    return bool(workers) and "," not in str(workers) and not has_slices
