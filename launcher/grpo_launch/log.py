"""The log that `-v` shows: why a plan came out as it did. No handler ever sees a secret."""

import logging

from grpo_launch.secrets import redact

log = logging.getLogger("grpo_launch")


def _redacted(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return True


log.addFilter(_redacted)
