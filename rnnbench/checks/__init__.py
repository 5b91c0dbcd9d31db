"""The checks that `rnnbench check`, `run` and the test of a trial share."""
