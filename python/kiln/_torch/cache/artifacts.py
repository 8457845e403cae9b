"""Lets `save_cache_artifacts` and `load_cache_artifacts` carry the entries of Kiln's disk cache.

A process may load them before it imports Kiln, so they cannot have a type of their own. They travel
as AOTAutograd's, under a key that it never asks for, and Kiln fetches them from that key's folder.
"""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

from kiln import _core
from kiln._base.torch_compat import autograd_cache_folder, record_cache_artifact

_TYPE, _KEY = "aot_autograd", "kiln"
_KEY_BYTES = 64

_fetched: set[tuple[Path, int]] = set()


def offer(key: str) -> None:
    """Makes the entry a part of what `save_cache_artifacts` gives."""
    if (contents := _core.find_in_cache(key)) is not None:
        entry = key.encode() + contents
        record_cache_artifact(_TYPE, _KEY, _core.cache_key(entry).encode() + entry)


def _is_private(status: os.stat_result) -> bool:
    """The folder is a temporary one by default, in which another user could have put code."""
    others = stat.S_IWOTH | (stat.S_IWGRP if status.st_gid != os.getegid() else 0)
    return status.st_uid == os.geteuid() and not status.st_mode & others


def fetch_loaded() -> bool:
    """Copies into Kiln's cache what has been loaded since the last call. Tells if there was any."""
    count = len(_fetched)
    with contextlib.suppress(OSError):
        for path in Path(autograd_cache_folder(_KEY)).iterdir():
            with contextlib.suppress(OSError):
                _fetch(path)
    return len(_fetched) > count


def _fetch(path: Path) -> None:
    if not path.is_file():
        return
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if (path, status.st_mtime_ns) in _fetched or not _is_private(status):
            return
        digest, entry = file.read(_KEY_BYTES), file.read()
    _fetched.add((path, status.st_mtime_ns))
    # The digest is also of Kiln's build.
    if digest == _core.cache_key(entry).encode():
        _core.store_in_cache(entry[:_KEY_BYTES].decode(), entry[_KEY_BYTES:])
