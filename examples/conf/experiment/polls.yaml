# @package _global_
# orpo-exp --config-dir conf +experiment=polls
defaults:
  - override /model: distilgpt2
  - override /loss: hinge
  - override /tracker: tensorboard
plugins: [my_lab.votes, my_lab.arcee]
data:
  path: polls.jsonl
  eval_fraction: 0.25
loss:
  beta: 1.0
optim:
  name: my_lab.optimizers.nesterov
  momentum: 0.8
  lr: 3e-3
train:
  epochs: 3
  batch_size: 6
  eval_every: 3
  samples: 0
  callbacks: [my_lab.callbacks.Perplexity, my_lab.callbacks.StopWhenPerfect]
