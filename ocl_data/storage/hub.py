"""Reads `hf://` files over HTTP, from the addresses that `HfFileSystem` gives.

Its own files read far ahead, trust a size from a listing that it never renews, and wait out a rate
limit one request at a time.
"""

import asyncio
from typing import Any

from ocl_data.storage import http


class Client(http.Client):
    def __init__(self, fs: Any) -> None:
        super().__init__({}, renews=True)
        self._fs = fs
        self._addresses: dict[str, str] = {}
        self._asking = asyncio.Lock()  # The first answer lists the folder for all that follow.

    async def _locate(self, url: str) -> tuple[str, dict[str, str]]:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        if url not in self._addresses:
            async with self._asking:
                self._addresses[url] = await asyncio.to_thread(self._fs.url, url)
        # The token is looked up each time, so that a new login takes effect.
        return self._addresses[url], await asyncio.to_thread(build_hf_headers, token=self._fs.token)
