"""Text that people type in is held to the same limits as text in records."""

import msgspec

from cluster.errors import Invalid
from resihp_agent.protocol.limits import MAX_NAME_CHARS, Name


def check_name(text: str, what: str) -> None:
    try:
        msgspec.convert(text.encode().decode(), Name)
    except (msgspec.ValidationError, UnicodeError):
        rule = f"1 to {MAX_NAME_CHARS} characters, with no control characters"
        raise Invalid(f"{what} must be {rule}.") from None
