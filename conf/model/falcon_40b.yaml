# @package _global_
model:
  path: tiiuae/falcon-40b
optim:
  lr: ${for_full_orpo:5e-6}
train:
  batch_size: 128
plan:
  config:
    _name_or_path: tiiuae/falcon-40b
    model_type: falcon
    vocab_size: 65024
    hidden_size: 8192
    num_hidden_layers: 60
    num_attention_heads: 128
    num_kv_heads: 8
    new_decoder_architecture: true
