_target_: hydra_plugins.orpo_exp_sweeper.TrialSweeper
params: null  # key: values, as on the command line
trials: null  # null runs the whole grid; a number searches it with Optuna
seed: 0       # of the search
