"""Reads what torch.save and pickle.dumps write, without PyTorch and without running their code.

A pickle can name any function. Here every name leads to one of the few readers below, to an inert
record, or to an error.
"""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

# As safetensors spells it: the storage class, and a NumPy type of that width.
DTYPES = {
    "F64": ("DoubleStorage", "<f8"),
    "F32": ("FloatStorage", "<f4"),
    "F16": ("HalfStorage", "<f2"),
    "BF16": ("BFloat16Storage", "<u2"),
    "I64": ("LongStorage", "<i8"),
    "I32": ("IntStorage", "<i4"),
    "U8": ("ByteStorage", "u1"),
    "BOOL": ("BoolStorage", "u1"),
}


class Unreadable(Exception):
    pass


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], Any]  # an array of DTYPES' type

    def values(self) -> Any:
        array = self.read()
        if self.dtype == "BF16":
            return (array.astype("<u4") << 16).view("<f4")
        return array.astype("<f4")


@dataclass(frozen=True)
class _Storage:
    dtype: str
    read: Callable[[], bytes]


class Record:
    """Stands in for an object of Transformer Engine's, and keeps its fields."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    def field(self, name: str) -> object:
        state = getattr(self, "state", None)
        return state.get(name) if isinstance(state, dict) else None


def _rebuild_tensor(
    storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object
) -> Tensor:
    def read() -> Any:
        item = np.dtype(DTYPES[storage.dtype][1])
        if 0 in shape:
            return np.empty(shape, item)
        # NumPy checks that the view stays inside the buffer.
        steps = [stride * item.itemsize for stride in strides]
        return np.ndarray(shape, item, storage.read(), offset * item.itemsize, steps)

    return Tensor(storage.dtype, tuple(shape), read)


def _load_storage(data: bytes) -> object:
    return _load_legacy(io.BytesIO(data))


def _latin1(text: str, _encoding: str) -> bytes:
    return text.encode("latin-1")


_READERS: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): _latin1,
    ("_io", "BytesIO"): io.BytesIO,
    ("torch._utils", "_rebuild_tensor_v2"): _rebuild_tensor,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda tensor, *_: tensor,
    ("torch.storage", "_load_from_bytes"): _load_storage,
    ("torch", "Size"): tuple,
}
_READERS.update({("torch", storage): dtype for dtype, (storage, _) in DTYPES.items()})


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], read_storage: Callable[[str], bytes]) -> None:
        super().__init__(file)
        self._read_storage = read_storage

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "transformer_engine":
            return Record
        if (module, name) in _READERS:
            return _READERS[module, name]
        raise Unreadable(f"its pickle calls for {module + '.' + name!r}, which is not allowed")

    def persistent_load(self, identifier: Any) -> _Storage:
        _, dtype, key, *_ = identifier
        return _Storage(dtype, lambda: self._read_storage(key))


def _no_storage(key: str) -> bytes:
    raise Unreadable(f"the data of storage {key!r} is missing")


def _load_legacy(file: IO[bytes]) -> object:
    """Five pickles (magic, version, system, value, keys), then each key's count and elements."""
    data: dict[str, bytes] = {}
    widths: dict[str, int] = {}

    class Sizing(_Unpickler):
        def persistent_load(self, identifier: Any) -> _Storage:
            storage = super().persistent_load(identifier)
            widths[identifier[2]] = np.dtype(DTYPES[storage.dtype][1]).itemsize
            return storage

    *_, value, keys = (Sizing(file, data.__getitem__).load() for _ in range(5))
    for key in keys:
        (count,) = struct.unpack("<q", file.read(8))
        data[key] = file.read(count * widths[key])
    return value


def load(file: IO[bytes]) -> object:
    """Tensors are read on demand, so `file` must stay open."""
    start = file.read(16)
    file.seek(0)
    if start.startswith(b"PK\x03\x04"):
        archive = zipfile.ZipFile(file)
        root = archive.namelist()[0].split("/")[0]
        with archive.open(f"{root}/data.pkl") as top:
            return _Unpickler(top, lambda key: archive.read(f"{root}/data/{key}")).load()
    if (0x1950A86A20F9469CFC6C).to_bytes(10, "little") in start:
        return _load_legacy(file)
    return _Unpickler(file, _no_storage).load()
