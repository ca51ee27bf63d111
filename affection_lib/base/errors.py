"""The one error that users are meant to read, also when memory runs out."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A kernel that the system kills for its memory says nothing, so it keeps the setting's name in
# the file that this variable names, where whoever started it can look.
NOTE = "AFFECTION_MEMORY_NOTE"
EXHAUSTED = re.compile(r"out of memory|can't allocate memory|not enough memory|ALLOC_FAILED")


class AffectionError(Exception):
    """Bad input or a missing step. The message names the place and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows."""
        return [f"Error: {self}"]


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, for a message: 'a, b, c and 12 more'."""
    names = [str(item) for item in items]
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


@contextmanager
def limited_by(setting: str) -> Iterator[None]:
    """Work whose memory grows with `setting`."""
    note = Path(os.environ.get(NOTE, os.devnull))
    earlier = note.read_text()
    with suppress(OSError):  # a full disk is reported where it costs something
        note.write_text(setting)
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or EXHAUSTED.search(str(error)):
            raise AffectionError(f"Out of memory. Lower {setting}.") from None
        raise
    finally:
        note.write_text(earlier)


def last_words(setting: str) -> str:
    """What to say of a process that was killed while `setting`, if any, bounded its memory."""
    remedy = f"Lower {setting}, or ask" if setting else "Ask"
    return f"was killed, most often for lack of memory. {remedy} for more memory."
