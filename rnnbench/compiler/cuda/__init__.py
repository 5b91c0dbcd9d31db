"""The CUDA back end.

One thread block runs one example's whole time loop, in one launch for each direction. Each loop nest is a parallel
loop over the block's threads, and the state stays in shared memory. PyTorch computes the products with weights that
the recurrence does not depend on, for all examples and steps at once.
"""
