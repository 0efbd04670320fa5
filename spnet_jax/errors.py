"""The one exception that stands for a mistake the user can mend."""

from collections.abc import Sequence


class UserError(ValueError):
    """Names the file or key at fault and the remedy. Commands print it and exit with status 2."""


def first_few(items: Sequence[object], limit: int = 5) -> str:
    """A list short enough for a message."""
    shown = ", ".join(map(str, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"
