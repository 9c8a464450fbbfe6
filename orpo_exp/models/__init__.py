"""Networks, written as single-device code. They know nothing of pairs, losses or files."""
