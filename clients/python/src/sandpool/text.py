"""Text that a guest or a sample's author has chosen."""


def printable(text: str) -> str:
    """Logs and tracebacks end up in terminals, which would obey control characters."""
    return text if text.isprintable() else ascii(text)
