# @package _global_
# python -m orpo_exp -m sweep=beta_lr
hydra:
  sweeper:
    params:
      loss.beta: 0.1,0.5
      optim.lr: 1e-5,5e-5
