# @package _global_
# The first of two stages: learn the chosen answers. recipe=mistral_orpo is the second.
defaults:
  - override /model: mistral_7b
  - override /data: ultrafeedback
  - override /loss: sft
optim:
  lr: 2e-5
  schedule: cosine
  warmup_steps: 20
train:
  epochs: 1
