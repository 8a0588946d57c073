"""fp8serve's engine and the hardware probes, in this process."""

import ctypes
import weakref
from pathlib import Path

import numpy as np
from timing import Array


class Native:
    """The library built from in_process.cc and probes.cc."""

    def __init__(self, build: Path) -> None:
        self.library = ctypes.CDLL(str(build / "libfp8serve_bench.so"))
        pointer, text, integer = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64
        self.library.OpenModel.argtypes = [text, text]
        self.library.OpenModel.restype = pointer
        self.library.CloseModel.argtypes = [pointer]
        self.library.RunModel.argtypes = [pointer, pointer, integer]
        self.library.RunModel.restype = ctypes.POINTER(ctypes.c_float)
        self.library.DescribeCpu.restype = text
        self.library.ReadMemory.restype = integer
        self.library.MultiplyFloats.restype = integer
        description = self.library.DescribeCpu()
        if description is None:
            raise RuntimeError("fp8serve cannot open the CPU")
        self.description: str = description.decode()
        self.instruction_set = self.description.split(", ")[-2]

    def read_memory(self) -> int:
        """Returns the bytes read."""
        return int(self.library.ReadMemory())

    def multiply_floats(self) -> int:
        """Returns the floating-point operations done."""
        bits = {"avx512_vnni": 512, "avx512": 512, "avx2": 256}.get(self.instruction_set, 128)
        return int(self.library.MultiplyFloats(bits))


class NativeModel:
    """A model that takes FP32 hidden states. A result lasts until the next call."""

    def __init__(self, native: Native, folder: Path, linear_dtype: str) -> None:
        self._run = native.library.RunModel
        self._handle = native.library.OpenModel(bytes(folder), linear_dtype.encode())
        if self._handle is None:
            raise RuntimeError(f"fp8serve cannot load {folder}")
        weakref.finalize(self, native.library.CloseModel, self._handle)

    def __call__(self, rows: Array) -> Array:
        result = self._run(self._handle, rows.ctypes.data, len(rows))
        if not result:
            raise RuntimeError("fp8serve refused the request")
        return np.ctypeslib.as_array(result, rows.shape)
