# @package _global_
# Teach a model to answer a short text with its label. Add data.path=texts_and_labels.csv.
defaults:
  - override /model: falcon_7b
model:
  lora:
    rank: 16
data:
  path: ${required:}
  eval_fraction: 0.2
  max_length: 256
loss:
  beta: ${for_orpo:1.0}
  nll_scope: response  # Learn the labels, and not the texts.
optim:
  lr: ${for_orpo:3e-4}
train:
  epochs: 3
  batch_size: 8
generate:
  max_tokens: 8
