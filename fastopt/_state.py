"""Saved state: a tree of plain values and arrays, in one `.npz` file without pickle.

docs/state.md describes the format.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastopt._intake import is_array, on_host
from fastopt_kernels.arrays import Array

FORMAT = 1
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError, RuntimeError)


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
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("xb") as file:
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
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                version = int(archive["fastopt_format"])
                if version == FORMAT:
                    return dict(_decode(json.loads(archive["tree"].tobytes()), archive))
        except (*_DAMAGE, OSError) as error:
            raise ValueError(
                f"{path} is truncated, damaged or not a fastopt state file ({error})"
            ) from error
    raise ValueError(
        f"{path} has state format {version}, but this release reads format {FORMAT}; "
        "upgrade fastopt to open it"
    )


def _encode(value: Any, name: str, arrays: dict[str, Array]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Mapping):
        return {
            "dict": [
                [
                    _encode(key, f"a key of {name}", arrays),
                    _encode(item, f"{name}[{key!r}]", arrays),
                ]
                for key, item in value.items()
            ]
        }
    if isinstance(value, (list, tuple)):
        items = [_encode(item, f"{name}[{index}]", arrays) for index, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    if is_array(value):
        array = on_host(name, value)
        if not array.dtype.hasobject:
            key = f"a{len(arrays)}"
            arrays[key] = array
            return {"array": key}
    raise TypeError(
        f"{name} is a {type(value).__name__}, which cannot be saved without pickle; "
        "use numeric arrays, numbers, strings, lists, tuples and dicts"
    )


def _decode(node: Any, archive: Mapping[str, Array]) -> Any:
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "array":
        return archive[content]
    if kind == "dict":
        return {_decode(key, archive): _decode(item, archive) for key, item in content}
    return {"list": list, "tuple": tuple}[kind](_decode(item, archive) for item in content)
