"""Resolve a name in a spec to a class: built in, or from a file, a package or a notebook."""
