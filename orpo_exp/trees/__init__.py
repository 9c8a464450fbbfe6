"""Examples as trees of tokens, and what a loss needs of them."""
