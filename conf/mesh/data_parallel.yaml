# Each device holds the whole model.
data: -1
fsdp: 1
sequence: null
tensor: 1
