"""Speed benchmarks against other implementations. `make bench` runs all; `make bench ONLY=peers` runs one."""
