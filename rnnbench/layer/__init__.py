"""`rnnbench.RNN`: a cell or a step module as a compiled PyTorch layer, outside the runner."""
