"""Makes text from workers and users safe to store."""


def storable(text: str) -> str:
    """Replace NUL, which PostgreSQL refuses, and lone surrogates, which UTF-8 cannot encode."""
    return text.encode(errors="replace").decode().replace("\0", "\ufffd")
