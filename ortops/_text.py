"""Text that comes from a user's model."""


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def first_cause(error: BaseException) -> str:
    """The message at the bottom of a chain of errors. onnx-ir wraps it in others that print the whole model."""
    while error.__cause__ is not None:
        error = error.__cause__
    return printable(str(error))
