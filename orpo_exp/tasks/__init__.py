"""One module for each `task=`. `dispatch` runs them."""
