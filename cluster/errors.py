"""Why a change was refused. The message is meant for the user."""

import math


class Refused(Exception):
    status = 400  # in HTTP


class Invalid(Refused):
    """The request makes no sense in any state."""


class Forbidden(Refused):
    status = 403


class Missing(Refused):
    status = 404


class Conflict(Refused):
    """The request does not fit the present state: it is stale, or already done."""

    status = 409


class TooLarge(Refused):
    status = 413


class TooManyAttempts(Refused):
    status = 429

    def __init__(self, what: str, retry_s: float) -> None:
        self.retry_s = max(1, math.ceil(retry_s))
        super().__init__(f"Too many {what}. Try again in {self.retry_s} s.")
