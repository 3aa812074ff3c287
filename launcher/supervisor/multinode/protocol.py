"""The messages between the leader and a follower, as JSON."""

import json
from typing import Any

import msgspec
from msgspec import Struct

from launcher.checkpoints.autosaves import Request
from launcher.command.attempt_spec import AttemptSpec
from launcher.shared import events
from launcher.supervisor.node.interface import Check, Health, NodeState, Outcome


class _Message(Struct, tag=True):
    pass


class Hello(_Message):
    """The first message each way. The leader is node 0."""

    node: int


class Alive(_Message):
    """Sent when there is nothing else to say, as a machine without power closes no connections."""


class Start(_Message):
    spec: AttemptSpec


class Signal(_Message):
    """From the leader: pass this to the trainer. From a follower: I have received this."""

    number: int


class Autosave(_Message):
    request: Request


class AskPositions(_Message):
    request: int
    is_urgent: bool


class End(_Message):
    pass


class CheckHealth(_Message):
    check: Check


class Dismiss(_Message):
    pass


class Polled(_Message):
    state: NodeState


class Ended(_Message):
    outcome: Outcome


class Checked(_Message):
    health: Health


_Order = Start | Autosave | AskPositions | End | CheckHealth | Dismiss
Message = Hello | Alive | Signal | _Order | Polled | Ended | Checked


def urgent_part(state: NodeState) -> tuple[int | None, bool, bool, list[int]]:
    """The part of a node's state whose change the leader must hear of at once."""
    answers = [
        state.answers.request if state.answers else 0,
        *(rank.autosave.request for rank in state.ranks),
    ]
    return state.exit_code, state.failing, any(rank.saving for rank in state.ranks), answers


def encode(message: Message) -> bytes:
    # The standard codec, as msgspec's refuses the lone surrogates that a file name in an event may hold.
    return json.dumps(message, default=_fields).encode()


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, Struct):
        return {"type": type(value).__name__, **msgspec.structs.asdict(value)}
    return events.encode(value) if isinstance(value, events.Event) else vars(value)


def decode(data: bytes) -> Message:
    """Raises ValueError for anything else."""
    try:
        message: Message = msgspec.convert(
            json.loads(data), Message, str_keys=True, dec_hook=lambda _, line: events.decode(line)
        )
    except (msgspec.ValidationError, KeyError) as error:
        raise ValueError(str(error)) from error
    return message
