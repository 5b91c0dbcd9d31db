"""The `Task` interface, and the value spaces, metrics and trees of its examples."""
