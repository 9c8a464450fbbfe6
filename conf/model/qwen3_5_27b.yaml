# @package _global_
model:
  path: Qwen/Qwen3.5-27B
plan:
  config:
    _name_or_path: Qwen/Qwen3.5-27B
    model_type: qwen3_5
    tie_word_embeddings: false
    text_config:
      model_type: qwen3_5_text
      vocab_size: 248320
      hidden_size: 5120
      intermediate_size: 17408
      num_hidden_layers: 64
      num_attention_heads: 24
      num_key_value_heads: 4
      head_dim: 256
      max_position_embeddings: 262144
      linear_num_value_heads: 48
