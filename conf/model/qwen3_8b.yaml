# @package _global_
model:
  path: Qwen/Qwen3-8B
plan:
  config:
    _name_or_path: Qwen/Qwen3-8B
    model_type: qwen3
    vocab_size: 151936
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    max_position_embeddings: 40960
    tie_word_embeddings: false
