import io
import os
import threading

from grpo_launch.run.console import Stream
from grpo_launch.run.supervise import relay
from grpo_launch.run.supervise.relay import Relay


def test_all_that_was_written_is_kept_however_late_and_a_strangers_open_pipe_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(relay, "_STALL_SECONDS", 0.01)
    reader, writer = os.pipe()
    shown, is_late = io.StringIO(), threading.Event()
    routes = [(os.fdopen(reader, "rb", buffering=0), Stream(shown))]
    relayed = Relay(tmp_path / "log", routes, [], observe=lambda text: text and is_late.wait())
    with os.fdopen(writer, "wb", buffering=0) as stranger:
        stranger.write(b"the cause\n")
        relayed.drain(gives_up=is_late.set)  # asked only once the first wait has run out
    assert shown.getvalue() == (tmp_path / "log").read_text() == "the cause\n"


def test_a_line_without_its_end_is_shown_once_and_bytes_stay_as_they_are(tmp_path):
    (reader, writer), (terminal, shown) = os.pipe(), os.pipe()
    with os.fdopen(shown, "w") as stream, os.fdopen(terminal, "rb", buffering=0) as screen:
        relayed = Relay(tmp_path / "log", [(os.fdopen(reader, "rb", buffering=0), Stream(stream))], ["made-up-value"])
        os.write(writer, b"\xff made-up-value? ")
        assert screen.read(100) == b"\xff <redacted>? "
        os.write(writer, b"yes\nlast")
        os.close(writer)
        relayed.drain()
        assert screen.read(100) == b"yes\nlast"
    assert (tmp_path / "log").read_text() == "\ufffd <redacted>? yes\nlast\n"
