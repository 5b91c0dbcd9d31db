"""The exceptions that make a caller fall back to the eager loop."""


class Unsupported(Exception):
    """The step cannot be compiled. The message gives the reason."""


class OutOfRange(Exception):
    """A batch holds a value that only PyTorch handles correctly, such as an index outside its tensor."""


class Miscompiled(Exception):
    """Compiled code differs from the step on a single example, which is a bug in the compiler."""
