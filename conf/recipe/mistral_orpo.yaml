# @package _global_
# The second stage, after recipe=mistral_sft. Add model.path=FIRST_RUN/export.
defaults:
  - override /model: mistral_7b
  - override /data: ultrafeedback
model:
  path: ${required:}
train:
  epochs: 1
