"""Apart from the package's other errors, which load Dynamo."""


class ArgumentError(TypeError, ValueError):
    """A typed function was called with other arguments than it declares."""


class TraceError(RuntimeError):
    """A function does something that cannot be compiled ahead of time."""
