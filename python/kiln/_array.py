"""Kiln's own array: enough to put data on a device and get it back without a framework."""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from kiln import _core
from kiln._base import libraries, short_floats
from kiln._base.devices import CPU, CUDA, Device, device_name, parse_device
from kiln._errors import KilnBufferError, KilnTypeError, KilnValueError, as_kiln_errors
from kiln._language.core.trace import current, is_tracing
from kiln._language.dtypes import DType, as_dtype
from kiln._language.ops import creation

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Array(_core.Array):
    """What `kiln.asarray` returns. Other libraries take it through DLPack."""

    __slots__ = ()

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise KilnTypeError("make an array with kiln.asarray")

    @property
    def dtype(self) -> DType:
        return as_dtype(self._dtype)

    @property
    def device(self) -> str:
        """Such as "cpu" or "cuda:0"."""
        return device_name(self._device)

    def numpy(self) -> NDArray[Any]:
        """A copy in host memory, once it is ready. NumPy has no bfloat16 or float8, so those are
        float32.
        """
        self._note_read()
        bits = _bits_of(transfer(self, CPU))
        if libraries.numpy_lacks(self._dtype):
            return short_floats.decoded(bits, self._dtype)
        result: NDArray[Any] = bits.view(self._dtype)
        return result if result.flags.forc else result.copy(order="K")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise KilnValueError("np.asarray copies a Kiln array; np.from_dlpack does not")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __bool__(self) -> bool:
        with as_kiln_errors("the truth of a Kiln array"):
            return bool(self.numpy())

    def __repr__(self) -> str:
        return f"kiln array(shape={self.shape}, dtype={self._dtype}, device={self.device!r})"

    def __reduce__(self) -> NoReturn:
        raise KilnTypeError("a Kiln array cannot be pickled or copied; use its .numpy()")

    def __dlpack_device__(self) -> Device:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: Device | None = None,
        copy: bool | None = None,
    ) -> object:
        self._note_read()
        device = self._device if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
        if device != self._device and (copy is False or device != CPU):
            raise KilnBufferError(
                f"an array on {self.device} cannot be lent to the device {device}"
            )
        copied = bool(copy) or device != self._device
        array = transfer(self, device) if copied else self
        versioned = max_version is not None and max_version[0] >= 1
        if array._read_only and not versioned:
            raise KilnBufferError("only DLPack 1.0 and later can lend a read-only array")
        if stream is not None and (not isinstance(stream, int) or not -1 <= stream < 2**64):
            raise KilnValueError(f"{stream!r} is no stream")
        # -1 asks for no ordering, and 0 and CUDA's 1 name the default stream, which is the array's.
        if device == CPU or stream is None or 0 <= stream <= int(device[0] == CUDA):
            return array._export(0, versioned, copied)
        return array._export(None if stream == -1 else stream, versioned, copied)

    def _note_read(self) -> None:
        """A trace must know that the elements of a captured array were seen."""
        if is_tracing():
            current().captures.note_read(self)


def _numpy_view(
    owner: object, address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any
) -> NDArray[Any]:
    """A NumPy array over memory that `owner` keeps alive. Strides are in elements."""
    import numpy as np

    interface = {
        "version": 3,
        "data": (address, False),
        "shape": shape,
        "strides": tuple(stride * dtype.itemsize for stride in strides),
        "typestr": f"u{dtype.itemsize}",
    }
    if 0 in shape:
        return np.empty(shape, dtype)
    holder = types.SimpleNamespace(owner=owner, __array_interface__=interface)
    view: NDArray[Any] = np.asarray(holder).view(dtype)
    return view


def transfer(source: Array, device: Device, *, follows: bool = False) -> Array:
    """A copy of `source` with the same strides.

    If it `follows` the source, a caller's graph that captures it copies again at each launch.
    """
    if CPU not in (source._device, device):
        source = transfer(source, CPU)
    if 0 in source.shape:
        return _core.empty(source.shape, source._dtype, device)
    reach = [(size - 1) * step for size, step in zip(source.shape, source._strides, strict=True)]
    memory = _core.empty([1 + sum(map(abs, reach))], source._dtype, device)
    target = memory._view(source.shape, source._strides, -sum(min(0, end) for end in reach))
    target._copy_span(source, follows)
    return target


def _bits_of(array: Array) -> NDArray[Any]:
    """A view of an array on the CPU as unsigned integers."""
    unsigned = libraries.numpy_dtype(f"u{array.dtype.itemsize}")
    return _numpy_view(array, array._address, array.shape, array._strides, unsigned)


def bytes_of(array: object) -> bytes:
    """The elements of an array of any library, row-major."""
    return _bits_of(transfer(asarray(array), CPU)).tobytes()


def _from_host(values: NDArray[Any], dtype: str) -> Array:
    """A row-major array on the CPU, which may share the memory of `values`."""
    import numpy as np

    if not libraries.numpy_lacks(dtype):
        return _core.share(np.asarray(values, dtype=dtype, order="C"))
    array = _core.empty(values.shape, dtype, CPU)
    _bits_of(array)[...] = short_floats.encoded(values, dtype)
    return array


def _is_row_major(array: Array) -> bool:
    step = 1
    for size, stride in zip(reversed(array.shape), reversed(array._strides), strict=True):
        if stride != step:
            return False
        step *= size
    return True


def asarray(
    x: object, /, *, dtype: object = None, device: str | None = None, copy: bool | None = None
) -> Any:
    """An array of any library, a nested list or a number, as a Kiln array on `device`.

    It shares the memory of `x` if the type and the device stay the same. Otherwise it is a
    row-major copy, made on the host. Inside a traced function, it is a traced value.
    """
    if is_tracing():
        return creation.asarray(x, dtype=dtype, copy=copy)
    wanted_type = None if dtype is None else as_dtype(dtype).name
    wanted_device = None if device is None else parse_device(device)
    if isinstance(x, Array):
        array = x
    elif _core.is_array(x):
        array = _core.share(x)
    elif copy is False:
        raise KilnValueError(f"asarray: a {type(x).__name__} must be copied, but copy=False")
    else:
        import numpy as np

        is_lacking = wanted_type and libraries.numpy_lacks(wanted_type)
        with as_kiln_errors(f"asarray of a {type(x).__name__}"):
            array = _core.share(np.array(x, None if is_lacking else wanted_type))
    wanted_type = wanted_type or array._dtype
    wanted_device = wanted_device or array._device
    if (wanted_type, wanted_device) == (array._dtype, array._device) and not copy:
        return array
    if copy is False:
        raise KilnValueError(
            f"asarray: {array._dtype} on {array.device} must be copied to become {wanted_type} "
            f"on {device_name(wanted_device)}, but copy=False"
        )
    if wanted_type != array._dtype or not _is_row_major(array):
        with as_kiln_errors("asarray"):
            array = _from_host(array.numpy(), wanted_type)
        if wanted_device == CPU:
            return array
    return transfer(array, wanted_device)


def moved(array: object, device: object) -> Any:
    """`array` if it is on `device`, which may be another library's, and else a Kiln array there."""
    is_there = _core.describe(array, "the result")[3] == parse_device(str(device))
    return array if is_there else asarray(array, device=str(device))


def hand_over(result: Array, like: Any) -> object:
    """`result` as an array of the library of `like`, if that can take it through DLPack."""
    if not hasattr(like, "__array_namespace__"):
        return result
    namespace = like.__array_namespace__()
    if not hasattr(namespace, "from_dlpack"):
        return result
    is_jax = getattr(namespace, "__name__", None) == "jax.numpy"
    if is_jax and result._dtype.endswith("64") and not sys.modules["jax"].config.jax_enable_x64:
        return result.numpy()  # JAX would narrow it
    if not is_jax or _is_row_major(result):
        return namespace.from_dlpack(result)
    # JAX takes only row-major memory.
    order = sorted(range(len(result.shape)), key=lambda axis: -result._strides[axis])
    dense = result._view([result.shape[i] for i in order], [result._strides[i] for i in order])
    if not _is_row_major(dense):
        return namespace.from_dlpack(asarray(result, copy=True))
    return namespace.transpose(namespace.from_dlpack(dense), [*map(order.index, sorted(order))])


def staged(holder: list[Any], device: Device) -> Array | Callable[[], Array]:
    """Takes a NumPy array out of `holder`, for a function on a GPU that has captured it.

    An array that nothing else refers to, such as `np.arange(n)` made during the trace, cannot
    change, and is copied once. For any other, the result is a function that copies it.
    """
    import numpy as np

    array = root = holder.pop()
    while isinstance(root.base, np.ndarray):
        root = root.base
    _, shape, strides, _, address = _core.describe(array, "a captured array")
    dtype, copy, watched = array.dtype, transfer(_core.share(array), device), weakref.ref(root)
    if root.base is None:
        array = root = None
    owner = watched()
    if owner is None:
        return copy
    source = _core.share(_numpy_view(owner, address, shape, strides, dtype))
    return lambda: transfer(source, device, follows=True)
