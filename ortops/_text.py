"""Text that comes from a user's model."""


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
