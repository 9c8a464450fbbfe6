# Chosen from the model, the data's lengths, the batch and the devices.
data: null
fsdp: null
sequence: null
tensor: null
