# One device alone, and FSDP over several.
data: 1
fsdp: -1
tensor: 1
