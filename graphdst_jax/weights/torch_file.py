"""Reading a state_dict that `torch.save` wrote, without running anything in it.

SOM-DST's checkpoints are in the format of PyTorch before 1.6, which PyTorch 2.16 will only load by running their
pickled code. Here a pickle can name nothing but a dictionary and the description of a tensor.
"""

import math
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.utils.trees import Tensors

_STORAGE_TYPES = {"FloatStorage": "<f4", "HalfStorage": "<f2", "DoubleStorage": "<f8", "LongStorage": "<i8"}
_STORAGE_TYPES |= {"BFloat16Storage": "bfloat16", "BoolStorage": "?"}  # JAX registers the first with NumPy
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


class _View(NamedTuple):
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self.dtypes: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _View(*arguments[:4])
        if module in ("torch", "torch.cuda") and name in _STORAGE_TYPES:
            return name
        raise UserError(f"it asks for {module}.{name}, and pickled code is never run")

    def persistent_load(self, reference: Any) -> str:
        _, storage_type, key, *_ = reference
        self.dtypes[key] = _STORAGE_TYPES[storage_type]
        return key


def read_state_dict(file: Path) -> Tensors:
    """Read either of torch.save's formats, as float32. Raises UserError for anything but plain tensors."""
    # A damaged pickle can raise nearly anything.
    with file.open("rb") as stream, prefix_errors(f"{file} is not a PyTorch state_dict of plain tensors", Exception):
        is_zip = stream.read(2) == b"PK"
        stream.seek(0)
        views, storages = _read_zip(stream) if is_zip else _read_legacy(stream)
        if others := [name for name, view in views.items() if not isinstance(view, _View)]:
            raise UserError(f"its entry {others[0]!r} is not a tensor")
        return {str(name): _materialise_view(view, storages[view.storage]) for name, view in views.items()}


def _read_zip(stream: IO[bytes]) -> tuple[dict[str, Any], Tensors]:
    [root] = zipfile.Path(zipfile.ZipFile(stream)).iterdir()
    unpickler = _TensorUnpickler((root / "data.pkl").open("rb"))
    views = unpickler.load()
    dtypes = unpickler.dtypes
    return views, {key: np.frombuffer((root / "data" / key).read_bytes(), dtypes[key]) for key in dtypes}


def _read_legacy(stream: IO[bytes]) -> tuple[dict[str, Any], Tensors]:
    """Five pickles (magic, version, system, the object, the storages' order), then each storage behind its length."""
    if _TensorUnpickler(stream).load() != _LEGACY_MAGIC:
        raise UserError("torch.save did not write it")
    for _ in ("version", "system"):
        _TensorUnpickler(stream).load()
    unpickler = _TensorUnpickler(stream)
    views, storages = unpickler.load(), {}
    for key in _TensorUnpickler(stream).load():
        dtype, length = np.dtype(unpickler.dtypes[key]), int.from_bytes(stream.read(8), "little")
        storages[key] = np.frombuffer(stream.read(length * dtype.itemsize), dtype, length)
    return views, storages


def _materialise_view(view: _View, storage: np.ndarray) -> np.ndarray:
    if math.prod(view.shape) > len(storage):
        raise UserError("a tensor is larger than its storage")
    strides = [stride * storage.itemsize for stride in view.strides]
    # Unlike as_strided, this constructor checks that the view stays inside the buffer.
    return np.ndarray(view.shape, storage.dtype, storage, view.offset * storage.itemsize, strides).astype(np.float32)
