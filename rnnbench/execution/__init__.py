"""How and where a cell runs: eagerly or compiled, on which device, and within which memory limit."""
