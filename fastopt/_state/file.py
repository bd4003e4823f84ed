"""Saved state: a tree of plain values and arrays, in one `.npz` file without pickle.

docs/state.md describes the format.
"""

import contextlib
import functools
import json
import math
import os
import shutil
import tokenize
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from fastopt._intake import is_array, on_host
from fastopt._intake.bfloat16 import to_ml_dtypes
from fastopt._state.format import FORMAT
from fastopt_kernels.arrays import Array

_DAMAGED_ARCHIVE = (zipfile.BadZipFile, EOFError, OSError, RuntimeError)
_DAMAGED_ENTRY = (KeyError, OverflowError, TypeError, ValueError, SyntaxError, tokenize.TokenError)
_USER_DEFINED = 2  # A dtype's `isbuiltin`. NumPy would save such values as raw bytes.


def save_state(path: str | os.PathLike[str], state: Mapping[Any, Any]) -> None:
    """Write a `state_dict()` to a file. An earlier file is replaced whole or not at all.

    Args:
        path: The file, used as given: no suffix is added.
        state: A dict of arrays, numbers, strings and None, or of dicts, lists and tuples of those.

    Example:
        >>> import fastopt, numpy as np, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fastopt.save_state(f"{folder}/run.npz", {"x": np.ones(2), "epoch": 3})
        ...     fastopt.load_state(f"{folder}/run.npz")
        {'x': array([1., 1.]), 'epoch': 3}
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict, as state_dict() gives; got {type(state).__name__}")
    arrays: dict[str, Any] = {}
    tree = json.dumps(_encode(state, "state", arrays)).encode()
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"cannot save {path}: it exists, and is not an ordinary file")
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        # The file that it replaces may be private, and a killed process leaves the draft behind.
        opener = functools.partial(os.open, mode=0o600 if target.exists() else 0o666)
        with open(draft, "xb", opener=opener) as file:
            np.savez(file, fastopt_format=FORMAT, tree=np.frombuffer(tree, np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def load_state(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Read what `save_state` wrote. Arrays come back as NumPy's; `load_state_dict` moves them.

    Raises:
        ValueError: The file is truncated, damaged, not fastopt's, or from a newer release.
    """
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                reader = _Reader(archive, os.fstat(file.fileno()).st_size)
                version = int(reader.array("fastopt_format"))
                if version == FORMAT:
                    return dict(reader.decode(json.loads(reader.array("tree").tobytes())))
        except _DAMAGED_ARCHIVE + _DAMAGED_ENTRY as error:
            raise ValueError(
                f"{path} is truncated, damaged or not a fastopt state file ({error})"
            ) from error
    raise ValueError(
        f"{path} has state format {version}, but this release reads format {FORMAT}; "
        "upgrade fastopt to open it"
    )


def _encode(value: Any, name: str, arrays: dict[str, Array] | None) -> Any:
    """A value as JSON's types. Its arrays go into `arrays`, which is None inside a dict's key."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Mapping):
        return {
            "dict": [
                [_encode(key, f"a key of {name}", None), _encode(item, f"{name}[{key!r}]", arrays)]
                for key, item in value.items()
            ]
        }
    if isinstance(value, (list, tuple)):
        items = [_encode(item, f"{name}[{index}]", arrays) for index, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    if is_array(value):
        if arrays is None:
            raise TypeError(f"{name} is an array, which cannot be a key when it is loaded")
        array = on_host(name, value, narrow=True)
        if array.dtype.isbuiltin == _USER_DEFINED:
            raise TypeError(f"{name} has dtype {array.dtype}; it must be bfloat16 or NumPy's own")
        if not array.dtype.hasobject:
            key = f"a{len(arrays)}"
            arrays[key] = array
            return {"array": key}
    raise TypeError(
        f"{name} is a {type(value).__name__}, which cannot be saved without pickle; "
        "use numeric arrays, numbers, strings, lists, tuples and dicts"
    )


class _Reader:
    """Reads an archive's entries, and never allocates more for them than the file's own size."""

    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        self._archive = archive
        self._unread = size

    def decode(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "array":
            return to_ml_dtypes(self.array(content))
        if kind == "dict":
            return {self.decode(key): self.decode(item) for key, item in content}
        return {"list": list, "tuple": tuple}[kind](map(self.decode, content))

    def array(self, key: str) -> Array:
        info = self._archive.getinfo(f"{key}.npy")
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"entry {key} is compressed, which save_state never does")
        self._unread -= info.file_size
        if self._unread < 0:
            raise ValueError("its entries are larger than the file")
        with self._archive.open(info) as entry:
            # NumPy allocates what the header says. The checksum is tested at the entry's very end.
            if _data_bytes(entry) != info.file_size - entry.tell():
                raise ValueError(f"entry {key} is not of the size that its header says")
            entry.seek(0)
            return np.lib.format.read_array(entry, allow_pickle=False)


def _data_bytes(entry: IO[bytes]) -> int:
    """The size that a `.npy` header claims for the data after it."""
    npy = np.lib.format
    is_first_version = npy.read_magic(entry) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    try:
        shape, _, dtype = read_header(entry)
    except MemoryError:  # Python's parser says so of an expression that is nested too deeply.
        raise ValueError("an entry's header cannot be read") from None
    return math.prod(shape) * dtype.itemsize
