# For large TPU slices: each layer is split over four neighbouring chips, and FSDP does the rest.
data: 1
fsdp: -1
sequence: null
tensor: 4
