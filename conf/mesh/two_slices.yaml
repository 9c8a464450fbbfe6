# FSDP within each TPU slice, and copies across the slower links between two slices.
data: 2
fsdp: -1
sequence: null
tensor: 1
