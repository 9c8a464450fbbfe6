from orpo_exp.sweeps import sweeper


class TrialSweeper(sweeper.TrialSweeper):
    """Hydra knows a plugin by the module that defines it."""
