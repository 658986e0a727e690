"""What the launchers of one job say to each other: one JSON object a line, bounded in size.

No message holds a value of the recipe, and none is taken as one.
"""

import select
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, JsonValue, TypeAdapter, ValidationError

GREETING_BYTES = 4096  # all that is read from a caller who has not yet said who it is
MESSAGE_BYTES = 2**25  # the reports of a thousand machines
_SEND_SECONDS = 30.0


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text[:500])


Text = Annotated[str, AfterValidator(_printable)]  # it ends up on a terminal


class Hello(BaseModel):
    kind: Literal["grpo-launch/1"] = "grpo-launch/1"
    name: Text
    rank: int  # as the user gave it
    machines: int


class Welcome(BaseModel):
    kind: Literal["welcome"] = "welcome"


class Roster(BaseModel):
    kind: Literal["roster"] = "roster"
    names: list[Text]
    rank: int = Field(ge=1)  # the receiver's


class Reports(BaseModel):
    kind: Literal["reports"] = "reports"
    reports: list[JsonValue]  # to machine 0, the sender's own; from it, everyone's


class Abort(BaseModel):
    kind: Literal["abort"] = "abort"
    name: Text
    exit_status: int
    reason: Text


Message = Hello | Welcome | Roster | Reports | Abort
_MESSAGES: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


class LinkLostError(Exception):
    """The other end has gone, or is no launcher."""


class Link:
    def __init__(self, connection: socket.socket, most_bytes: int) -> None:
        connection.settimeout(_SEND_SECONDS)
        self.most_bytes = most_bytes
        self._connection = connection
        self._received = bytearray()

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()

    def send(self, message: Message | None) -> None:
        """None is an empty line. A link that is lost shows on receiving, after the other end's last message."""
        with suppress(OSError):
            self._connection.sendall((message.model_dump_json().encode() if message else b"") + b"\n")

    def receive(self) -> Message | None:
        """The next message, if all of it has arrived. It never waits."""
        while b"\n" not in self._received:
            if len(self._received) > self.most_bytes:
                raise LinkLostError
            if not wait_for_any([self], 0):
                return None
            try:
                data = self._connection.recv(2**16)
            except OSError as error:
                raise LinkLostError from error
            if not data:
                raise LinkLostError
            self._received += data
        line, _, rest = self._received.partition(b"\n")
        self._received = rest.lstrip(b"\n")
        try:
            return _MESSAGES.validate_json(line) if line else None
        except ValidationError as error:
            raise LinkLostError from error


def wait_for_any(sources: Iterable[Link | socket.socket], seconds: float) -> bool:
    poller = select.poll()
    for source in sources:
        poller.register(source, select.POLLIN)
    return bool(poller.poll(seconds * 1000))
