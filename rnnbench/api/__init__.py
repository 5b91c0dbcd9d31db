"""The library functions that implement the commands. They do not print."""
