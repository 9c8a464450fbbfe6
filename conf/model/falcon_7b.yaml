# @package _global_
model:
  path: tiiuae/falcon-7b
optim:
  lr: ${for_full_orpo:5e-6}
train:
  batch_size: 32
plan:
  config:
    _name_or_path: tiiuae/falcon-7b
    model_type: falcon
    vocab_size: 65024
    hidden_size: 4544
    num_hidden_layers: 32
    num_attention_heads: 71
    multi_query: true
