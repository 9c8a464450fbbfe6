# @package _global_
# What suits the demo's 306 short pairs. It is chosen whenever data.path is builtin:demo, and every
# other preset and override wins over it.
data:
  eval_fraction: 0.14
loss:
  beta: ${for_orpo:1.0}
  nll_scope: response
optim:
  lr: ${for_full_orpo:5e-5}
  warmup_steps: 2
train:
  batch_size: 15
  eval_every: 9
