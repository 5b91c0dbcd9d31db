"""Plan and validate the trials of a spec, and run them in this process, in worker processes or on a cluster."""
