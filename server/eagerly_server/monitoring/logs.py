"""A server's log on standard error: a line for each record, as text or as JSON."""

import datetime
import json
import logging
from typing import Any

from eagerly_core.text import printable, without_token

# What a record holds beyond these came from `extra=`.
_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, token: str | None) -> None:
        super().__init__()
        self._as_json = as_json
        self._token = token

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
        message = self._clean(record.getMessage())
        trace = self._clean(self.formatException(record.exc_info)) if record.exc_info else ""
        if not self._as_json:
            # Only a record starts at the margin, so no text can pass for one.
            lines = [f"{time} {record.levelname} {record.name}: {message}", *trace.splitlines()]
            return "\n    ".join(map(printable, lines))
        fields: dict[str, Any] = {"time": time, "level": record.levelname, "logger": record.name, "message": message}
        for name, value in vars(record).items():
            if name not in _BUILT_IN:
                fields.setdefault(name, value if isinstance(value, int | None) else self._clean(str(value)))
        return json.dumps(fields | ({"exception": trace} if trace else {}))

    def _clean(self, text: str) -> str:
        return without_token(text, self._token)


def configure(log_format: str, level: str, token: str | None) -> None:
    """`level` is for eagerly's own records. Other libraries' show from WARNING."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format == "json", token))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("eagerly").setLevel(level.upper())
