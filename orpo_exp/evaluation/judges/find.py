"""From `judge.name` to a judge."""

from orpo_exp import registry
from orpo_exp.config.settings import Config
from orpo_exp.evaluation.judges import Judge
from orpo_exp.evaluation.judges.function import FunctionJudge
from orpo_exp.parallel.programs import Programs


def find_judge(config: Config, programs: Programs) -> Judge | None:
    if (name := config.judge.name) is None:
        return None
    if registry.is_built_in("judge.name", name):
        return registry.resolve("judge.name", name)(config, programs)
    return FunctionJudge(name)
