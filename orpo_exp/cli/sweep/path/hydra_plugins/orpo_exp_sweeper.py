from orpo_exp.cli.sweep import sweeper


class TrialSweeper(sweeper.TrialSweeper):
    """Hydra knows a plugin by the module that defines it."""
