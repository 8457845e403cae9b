"""A compiled graph that loads without Dynamo's, for `aot_compile` and the precompile cache."""

from __future__ import annotations

import dataclasses
import functools
import pickle
import time
from collections.abc import Callable
from typing import Any

from kiln import _core
from kiln._base.torch_compat import (
    BackendCacheArtifact,
    SerializableCallable,
    record_backend_artifact,
)
from kiln._errors import KilnRuntimeError
from kiln._torch.as_is import as_is
from kiln._torch.cache import artifacts
from kiln._torch.cache.keys import BUILDS
from kiln._torch.cache.pickling import Loader, UnsavableError
from kiln._torch.cache.records import Record, restore
from kiln._torch.run.compiled import Request

Call = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class _Contents:
    graph: bytes  # Dynamo's
    record: Record | None  # unless the graph runs as it is
    replays: bool
    number: int  # it is in the names of the functions, and so in the keys of their kernels


def _running_as_is(graph: bytes) -> Call:
    """Few calls need it, so it is loaded by the first that does."""
    load = functools.cache(lambda: as_is(Loader({}, {}).load(graph)))
    return lambda *arguments: load()(*arguments)


class Standalone(SerializableCallable):  # type: ignore[misc]
    def __init__(self, call: Call, request: Request, contents: _Contents | UnsavableError) -> None:
        self._call, self._request, self._contents = call, request, contents

    @classmethod
    def of(
        cls,
        call: Call,
        request: Request,
        graph: bytes | UnsavableError,
        record: Record | UnsavableError | None,
    ) -> Standalone:
        if isinstance(graph, UnsavableError):
            return cls(call, request, graph)
        if isinstance(record, UnsavableError):
            return cls(call, request, record)
        return cls(call, request, _Contents(graph, record, request.replays, request.number))

    def __call__(self, *arguments: object) -> Any:
        return self._call(*arguments)

    @classmethod
    def serialize_compile_artifacts(cls, function: Standalone) -> bytes:
        """With the kernels that have been compiled so far, if the disk cache has them."""
        if isinstance(function._contents, UnsavableError):
            raise KilnRuntimeError(f"Kiln cannot save this graph, since {function._contents}")
        kernels = {key: _core.find_in_cache(key) for key in function._request.cache_keys}
        return BUILDS.encode() + pickle.dumps((function._contents, kernels))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Standalone:
        if not data.startswith(BUILDS.encode()):
            raise KilnRuntimeError(
                "this graph was saved by another build of Kiln, PyTorch or Python; compile it again"
            )
        contents, kernels = pickle.loads(data[len(BUILDS) :])
        artifacts.fetch_loaded()  # the precompile cache has the later kernels there
        for key, entry in kernels.items():
            if entry is not None and _core.find_in_cache(key) is None:
                _core.store_in_cache(key, entry)
        request = Request(None, time.perf_counter(), contents.replays, number=contents.number)
        call = plain = _running_as_is(contents.graph)
        if contents.record is not None:
            call = restore(contents.record, request, lambda: plain, {})
        return cls(call, request, contents)

    def offer_for_precompiling(self, backend_id: str) -> None:
        """Without this, PyTorch warns and leaves the graph's frame out of its cache."""
        if not isinstance(self._contents, UnsavableError):
            record_backend_artifact(_Artifact(backend_id, self.serialize_compile_artifacts(self)))


class _Artifact(BackendCacheArtifact):  # type: ignore[misc]
    def after_deserialization(self) -> Standalone:
        return Standalone.deserialize_compile_artifacts(self.content)
