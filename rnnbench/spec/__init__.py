"""Parse and validate a spec into configurations, and compute their identity."""
