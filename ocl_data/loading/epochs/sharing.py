"""Ranks of a streamed epoch take equal steps by giving batches to those that have run out."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from ocl_data.loading import ranks
from ocl_data.loading.workers.pool import Batches
from ocl_data.plan.dealing import RankShare

_ABSENT, _EMPTY = -2, -1


def shared_out(own: Iterator[Any], share: RankShare) -> Batches:
    """Every batch goes to one rank, until too few are left for all. All ranks must iterate it.

    Processes that share a model have the same `share.rank` and batches, and one of them sends.
    """
    process = ranks.rank_and_world()[0]
    while True:
        held = list(itertools.islice(own, 1))
        mine = [_ABSENT] * share.world
        mine[share.rank] = process if held else _EMPTY
        senders = ranks.largest(mine)
        givers = deque(rank for rank, sender in enumerate(senders) if sender >= 0)
        takers = deque(rank for rank, sender in enumerate(senders) if sender == _EMPTY)
        while takers:
            if not givers:
                return
            giver = givers.popleft()
            spare = list(itertools.islice(own, 1)) if giver == share.rank else []
            if spare := ranks.broadcast(spare, senders[giver]):
                givers.append(giver)
                if takers.popleft() == share.rank:
                    held = spare
        yield held.pop()
