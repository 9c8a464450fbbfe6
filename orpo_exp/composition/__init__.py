"""From a command's words to a `Config`, through Hydra. The command, the API and sweeps share it."""
