# Each device holds a part of the weights and of the optimiser state.
data: 1
fsdp: -1
sequence: null
tensor: 1
