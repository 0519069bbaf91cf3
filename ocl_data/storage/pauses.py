"""The pauses that servers ask for. All requests of a process to one host share them."""

import asyncio
import re
import time
from collections.abc import Mapping
from datetime import timezone
from email.utils import parsedate_to_datetime

from ocl_data.storage import urls

_until: dict[str, float] = {}


def _timestamp(date: str) -> float | None:
    try:
        parsed = parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return parsed.replace(tzinfo=parsed.tzinfo or timezone.utc).timestamp()


def asked_for(headers: Mapping[str, str]) -> float:
    """The seconds that an answer's headers ask to wait, or 0."""
    named = {name.lower(): value for name, value in headers.items()}
    text = named.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    if (then := _timestamp(text)) is not None:
        now = _timestamp(named.get("date", "")) or time.time()  # Our clock may differ.
        return max(then - now, 0)
    used_up = re.search(r"\br=0\s*;\s*t=([0-9]+)", named.get("ratelimit", ""))  # Hugging Face.
    return float(used_up[1]) if used_up else 0


def begin(url: str, seconds: float) -> bool:
    """Hold back requests to the host of `url`. False if they were held back already."""
    host, now = urls.host(url), time.monotonic()
    before = _until.get(host, 0)
    _until[host] = max(before, now + seconds)
    return before <= now


def _left(url: str) -> float:
    return _until.get(urls.host(url), 0) - time.monotonic() if _until else 0


def wait(url: str) -> None:
    while (seconds := _left(url)) > 0:
        time.sleep(seconds)


async def wait_async(url: str) -> None:
    while (seconds := _left(url)) > 0:
        await asyncio.sleep(seconds)
