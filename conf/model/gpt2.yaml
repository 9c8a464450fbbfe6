path: openai-community/gpt2
