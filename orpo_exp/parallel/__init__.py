"""Devices and processes: the mesh, hosts that agree, signals, and compiled programs."""
