"""From `judge.name` to a judge."""

from orpo_exp import registry
from orpo_exp.config.marks import Result
from orpo_exp.config.settings import Config
from orpo_exp.evaluation.judges import Judge
from orpo_exp.evaluation.judges.function import FunctionJudge
from orpo_exp.hf.folder import ModelFolder, find_model_as
from orpo_exp.parallel.programs import Programs
from orpo_exp.storage.identity import Identity, identify


def find_judge(config: Config, programs: Programs) -> Judge | None:
    if (name := config.judge.name) is None:
        return None
    if registry.is_built_in("judge.name", name):
        return registry.resolve("judge.name", name)(config, programs)
    return FunctionJudge(name, config.judge.timeout if config.job_kind.is_online else None)


def judge_identity(config: Config) -> Identity:
    """What decides a verdict. Nothing, where there is no judge."""
    if config.judge.name is None:
        return {}
    reward_model = find_reward_model(config)
    contents = {"judge.path": reward_model.fingerprint} if reward_model else {}
    return identify(config, [Result.VERDICTS], contents)


def find_reward_model(config: Config) -> ModelFolder | None:
    return find_model_as("judge.path", config.judge.path) if config.judge.path else None
