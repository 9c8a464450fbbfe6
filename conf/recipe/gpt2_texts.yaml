# @package _global_
# Teach a model to write like a list of texts. Add data.path=texts.txt.
defaults:
  - override /model: gpt2
  - override /loss: sft
data:
  path: ${required:}
  eval_fraction: 0.1
optim:
  lr: 2e-4
train:
  epochs: 4
generate:
  max_tokens: 48
