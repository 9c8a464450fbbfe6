# @package _global_
# The ORPO paper's ablation, at a size that two CPU cores finish in a quarter of an hour. With lambda
# at 0 the loss is SFT's alone. benchmarks/lambda_study.py runs it and draws the figure.
# python -m orpo_exp -m sweep=lambda_study data.path=pairs.json
defaults:
  - override /model: distilgpt2
data:
  eval_fraction: 0.2
optim:
  lr: 1e-4
train:
  eval_every: 20
  keep_checkpoints: 1
hydra:
  sweeper:
    params:
      loss.beta: 0.0,0.1,0.5,1.0
