"""The jobs' notice board, which is a few keys in the head's own key-value store."""

from __future__ import annotations

import json
import time

from ray.experimental import internal_kv

from tunefleet.scheduler.pools.cluster.view import Claim, Place, Posting

_NAMESPACE = b"tunefleet-board-1"  # A change of format takes a new number.
# A posting that has not changed for this long is deleted, and its leases count as another workload's. A job that was
# only held up posts again.
_SILENT_S = 10.0


class Board:
    """Holds one job's name, and when each other job's posting last changed. Hosts' clocks need not agree."""

    def __init__(self, job: str) -> None:
        self._key = job.encode()
        self._beat = 0
        self._last_change: dict[bytes, tuple[bytes, float]] = {}
        self._alive: set[bytes] = set()  # those that have been seen to change

    def post(self, posting: Posting) -> None:
        self._beat += 1
        claims = [
            {**vars(claim), "limits": list(claim.limits.items()), "held": list(claim.held.items())}
            for claim in posting.claims
        ]
        text = json.dumps([self._beat, {**vars(posting), "claims": claims}])
        internal_kv._internal_kv_put(self._key, text.encode(), namespace=_NAMESPACE)

    def withdraw(self) -> None:
        internal_kv._internal_kv_del(self._key, namespace=_NAMESPACE)

    def others(self) -> dict[str, Posting]:
        """A posting counts once it has changed, so that one which a killed job has left holds up no other."""
        now = time.monotonic()
        before, self._last_change = self._last_change, {}
        postings = {}
        for key in internal_kv._internal_kv_list(b"", namespace=_NAMESPACE):
            text = None if key == self._key else internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
            if text is None:
                continue
            old_text, changed_at = before.get(key, (text, now))
            if text != old_text:
                changed_at = now
                self._alive.add(key)
            self._last_change[key] = (text, changed_at)
            if now - changed_at > _SILENT_S:
                internal_kv._internal_kv_del(key, namespace=_NAMESPACE)
            elif key in self._alive:
                postings[key.decode()] = _posting_of(text)
        self._alive.intersection_update(self._last_change)
        return postings


def _posting_of(text: bytes) -> Posting:
    _, posting = json.loads(text)
    for claim in posting["claims"]:
        for name in ("limits", "held"):
            claim[name] = {Place(*place): count for place, count in claim[name]}
    return Posting(**{**posting, "claims": [Claim(**claim) for claim in posting["claims"]]})
