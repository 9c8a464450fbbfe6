# Model-written and model-labelled pairs that prefer an answer to open with "Short answer:".
path: builtin:demo
