"""Turns a guest's bytes into text that is short and has no control characters."""

ESCAPES = {byte: f"\\x{byte:02x}" for byte in range(256) if not 0x20 <= byte < 0x7F or byte == ord("\\")}


def printable(raw: bytes, length: int) -> str:
    return shorten(raw[: length + 1].decode("latin-1").translate(ESCAPES), length)


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
