"""The error that users see."""


class ScanError(Exception):
    """Bad input or settings. The message is one line: the cause, then what to do about it."""


def describe(error: BaseException) -> str:
    """One line for any exception."""
    text = " ".join(str(error).split())
    return text if isinstance(error, ScanError | OSError) else f"{type(error).__name__}: {text[:300]}"


def printable(text: str) -> str:
    """Names come from the suspect's files, and a control character in one could rewrite the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
