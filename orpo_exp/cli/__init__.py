"""The command line: arguments, Hydra's composition, help, and the sweeper."""
