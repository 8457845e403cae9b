"""What the tests of replay share."""

import gc

from kiln import _core


class Replays:
    """Counts captures and replays since it was made."""

    def __init__(self):
        self._start = _core.replay_stats()

    @property
    def captures(self):
        return _core.replay_stats()[0] - self._start[0]

    @property
    def count(self):
        return _core.replay_stats()[1] - self._start[1]


def kept_bytes():
    gc.collect()
    return _core.replay_stats()[2]
