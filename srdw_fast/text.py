"""Shows text that came from a suspect file."""


def printable(text: str) -> str:
    """One line, with control and direction characters escaped, so that it can steer no terminal and pose as nothing."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
