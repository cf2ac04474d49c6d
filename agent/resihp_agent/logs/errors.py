class ReadError(ValueError):
    """A file that cannot be read as step times. The message names the cause."""


def shown(value: object) -> str:
    """A piece of the file, cut short and made safe to print."""
    text = str(value).strip()
    return repr(text if len(text) <= 60 else text[:60] + "...")
