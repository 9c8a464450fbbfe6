# @package _global_
# orpo-exp -m --config-dir conf +experiment=polls sweep=margins
hydra:
  sweeper:
    params:
      loss.margin: 0.5,2.0
