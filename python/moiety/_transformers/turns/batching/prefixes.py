"""Keeps transformers from sharing a cached prefix between adapters, or between two versions of one.

It finds a block of the KV cache by a hash of the block's tokens and of the block before it. So the first tokens of a
request, as that hash sees them, are mixed with a salt that stands for the request's adapters and their values.
"""

from __future__ import annotations

import copy
import hashlib
import struct
from collections.abc import Callable, Hashable
from typing import Any

_SALT = "_moiety_salt"  # of a request; None if its blocks are to serve no other
_SALTED_TOKENS = 4  # the least that a block holds


def _salt_of(version: Hashable) -> tuple[int, ...]:
    return struct.unpack(f"<{_SALTED_TOKENS}i", hashlib.sha256(repr(version).encode()).digest()[: 4 * _SALTED_TOKENS])


def _salted(tokens: list[int], salt: tuple[int, ...]) -> list[int]:
    return [int(token) ^ bits for token, bits in zip(tokens, salt, strict=False)] + tokens[len(salt) :]


def separate_prefixes(processor: Any, version_of: Callable[[Any], Hashable]) -> None:
    """`version_of` takes a request's state. It may be slow, so it is not asked about a prompt that fills no block."""
    cache, scheduler = processor.cache, processor.scheduler
    # transformers has renamed both since 5.17.
    marking = "mark_complete_blocks" if hasattr(cache, "mark_complete_blocks") else "mark_shareable_blocks_as_complete"
    block_size = getattr(processor.cb_config, "page_size", None) or cache.block_size
    search, mark = cache.search_prefix_match, getattr(cache, marking)

    def search_own(request_id: str, tokens: list[int]) -> int:
        state = scheduler.waiting_requests[request_id]
        salt = vars(state)[_SALT] = _salt_of(version_of(state)) if len(tokens) >= block_size else None
        return 0 if salt is None else int(search(request_id, _salted(tokens, salt)))

    def mark_own(state: Any, blocks: Any) -> None:
        salt = vars(state).get(_SALT)
        if not blocks or salt is None:
            return
        if salt != _salt_of(version_of(state)):  # the request goes on, but its blocks are of two versions
            vars(state)[_SALT] = None
            return
        as_hashed = copy.copy(state)
        as_hashed.initial_tokens = _salted(state.initial_tokens, salt)
        mark(as_hashed, blocks)

    cache.search_prefix_match = search_own
    setattr(cache, marking, mark_own)
