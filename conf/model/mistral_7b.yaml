# @package _global_
# The ORPO paper's model and settings. It has no chat template, so messages use the built-in one.
model:
  path: mistralai/Mistral-7B-v0.1
data:
  max_length: 2048
loss:
  beta: ${for_orpo:0.1}
optim:
  lr: ${for_full_orpo:5e-6}
  schedule: inverse_sqrt
  warmup_steps: 200
train:
  epochs: 5
  batch_size: 32
plan:
  config:
    _name_or_path: mistralai/Mistral-7B-v0.1
    model_type: mistral
    vocab_size: 32000
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 32768
    sliding_window: 4096
    rms_norm_eps: 1e-5
