# @package _global_
# 27 trials of a very small model. benchmarks/halving_study.py runs them with halving and without.
# python -m orpo_exp -m sweep=halving_study data.path=pairs.json
model:
  path: EleutherAI/pythia-14m
data:
  eval_fraction: 0.2
  test_fraction: 0.2
  chat_template: plain
train:
  epochs: 2
  batch_size: 8
hydra:
  sweeper:
    halving: 4
    keep: best
    params:
      loss.beta: 0.1,0.5,2.0
      optim.lr: 1e-5,1e-4,1e-3
      optim.schedule: constant,linear,cosine
