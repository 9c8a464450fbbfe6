# @package _global_
model:
  path: google/gemma-3-27b-it
plan:
  config:
    _name_or_path: google/gemma-3-27b-it
    model_type: gemma3
    text_config:
      model_type: gemma3_text
      hidden_size: 5376
      intermediate_size: 21504
      num_hidden_layers: 62
      num_attention_heads: 32
      num_key_value_heads: 16
      head_dim: 128
      sliding_window: 1024
