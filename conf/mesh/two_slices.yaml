# FSDP within each TPU slice, and copies across the slower links between two slices.
data: 2
fsdp: -1
tensor: 1
