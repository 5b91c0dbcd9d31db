"""Compile a step function to a native loop over time, forward and backward. It imports nothing else of rnnbench.

`pipeline.py` lists the passes in order, and `scan.py` is the entry point.
"""
