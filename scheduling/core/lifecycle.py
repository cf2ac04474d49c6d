"""The states of a proposal, and the moves between them."""

from enum import StrEnum


class State(StrEnum):
    PENDING = "pending"
    APPROVED = "approved"
    APPLYING = "applying"
    APPLIED = "applied"
    VERIFIED = "verified"
    REJECTED = "rejected"
    SUPERSEDED = "superseded"
    EXPIRED = "expired"
    FAILED = "failed"
    ROLLED_BACK = "rolled_back"


MOVES: dict[State, set[State]] = {
    State.PENDING: {State.APPROVED, State.REJECTED, State.SUPERSEDED, State.EXPIRED},
    State.APPROVED: {State.APPLYING, State.APPLIED, State.FAILED},
    State.APPLYING: {State.APPLIED, State.FAILED},
    State.APPLIED: {State.VERIFIED, State.ROLLED_BACK},
    State.VERIFIED: {State.ROLLED_BACK},
    # The job is the authority: it may confirm a plan after the server gave up waiting.
    State.FAILED: {State.APPLIED},
}
IN_FLIGHT = (State.APPROVED, State.APPLYING)
TAKEN_UP = (State.APPLIED, State.VERIFIED, State.ROLLED_BACK)


def states_before(state: State) -> list[State]:
    return [earlier for earlier, later in MOVES.items() if state in later]
