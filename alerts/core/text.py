"""Makes users' text harmless in chat: it cannot ping, link or format, and it fits."""

import re
from collections.abc import Callable

import msgspec

from alerts.core.message import Message

_INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MARKDOWN = re.compile(r"([\\`*_~|\[\]()#:$])")
_BARE_DOMAIN = re.compile(r"(?<=\w)\.(?=[a-z]{2,}\b)", re.IGNORECASE)


def plain(text: str) -> str:
    """One line, with no mention and nothing that a chat client would turn into a link."""
    text = _INVISIBLE.sub(" ", text).replace("@", "\N{FULLWIDTH COMMERCIAL AT}")
    return re.sub(r"(?i)\b(www)\.", r"\1[.]", text).replace("://", "[:]//")


def tagless(text: str) -> str:
    """For services that read <...> as a mention or a link and have no escape for it."""
    return plain(text).translate({ord("<"): "\u2039", ord(">"): "\u203a"})


def without_domains(text: str) -> str:
    """For services that also link a bare host name."""
    return _BARE_DOMAIN.sub("[.]", tagless(text))


def markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\1", tagless(text))


def fit(text: str, max_bytes: int, escape: Callable[[str], str] = plain) -> str:
    """Escape, and cut so that the JSON string is at most `max_bytes`. No escape is cut in two."""
    escaped = escape(text)
    while (size := len(msgspec.json.encode(escaped))) > max_bytes:
        text = text[: len(text) * max_bytes // size - 1]
        escaped = escape(text) + "\u2026"
    return escaped


def clean(message: Message, escape: Callable[[str], str]) -> Message:
    """The message as chat may show it: at most 250 + 2,000 + 8 x 400 bytes of text."""
    return msgspec.structs.replace(
        message,
        title=fit(message.title, 250, escape),
        text=fit(message.text, 2_000, escape),
        facts=[(label, fit(value, 400, escape)) for label, value in message.facts[:8]],
    )
