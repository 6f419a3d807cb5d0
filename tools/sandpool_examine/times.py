"""Times, which are whole nanoseconds since 1970 everywhere but in JSON."""

from datetime import UTC, datetime, timedelta

SECOND = 1_000_000_000
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def parse_time(text: str) -> int:
    """Reads an RFC 3339 time."""
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None:
        raise ValueError(f"the time {text} needs a zone, such as Z")
    return (moment - EPOCH) // timedelta(microseconds=1) * 1000


def format_time(time: int | None) -> str | None:
    """Writes an RFC 3339 time. A disk can hold times that have no such form."""
    if time is None:
        return None
    try:
        moment = EPOCH + timedelta(microseconds=time // 1000)
    except OverflowError:
        return None
    return moment.isoformat().replace("+00:00", "Z")
