# @package _global_
# Optuna looks for the best lambda and learning rate. More trials reopen a finished search.
# python -m orpo_exp -m sweep=search data.path=pairs.jsonl
hydra:
  sweeper:
    trials: 12
    params:
      loss.beta: tag(log, interval(0.05, 2.0))
      optim.lr: tag(log, interval(2e-6, 2e-4))
