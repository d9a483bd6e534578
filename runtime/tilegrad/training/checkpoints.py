"""The state file: safetensors, keyed by the names of the training graph's inputs.

docs/files.md has the format. Files of every earlier version must go on loading.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from tilegrad.training import onnx_state, optimizer_state, traced_state
from tilegrad.training.state import STEPS_OF_A_PROCESS, State
from tilegrad_compiler.core.dtypes import BY_NAME, NDArray
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.core.values import Array, Value
from tilegrad_compiler.errors import Error
from tilegrad_compiler.files import StrPath, accessing, flush, replacing
from tilegrad_compiler.graph.builder import RANDOM_STATE
from tilegrad_compiler.interrupts import holding_ctrl_c
from tilegrad_compiler.training.gradients import FIRST_ADAPTATION
from tilegrad_compiler.training.names import members

FORMAT, VERSION = "tilegrad", 1
_OWN_NOTES, _LEFT_OUT = ("format", "version", "optimizer"), "tilegrad.left_out"
_REPLICAS, _LOSS_SCALE = ".replicas", "optimizer.loss_scale_adaptation"
_TYPES = {  # by safetensors' names, such as F32 and U8
    name.replace("float", "f").replace("uint", "u").replace("int", "i").upper(): dtype
    for name, dtype in BY_NAME.items()
}

Tensors = dict[str, NDArray]


def state_of(owner: State) -> Tensors:
    """The arrays share storage with the model and the optimizer."""
    tensors = members(owner.model)
    state = {name: owner.frontend.to_numpy(x) for name, x in tensors.items()}
    if link := owner.link:
        own = optimizer_state.moments if link.algorithm else traced_state.arrays
        state |= optimizer_state.settings(link) | own(link, tensors)
    state |= {RANDOM_STATE: owner.random_state, **owner.own}
    return {name: np.asarray(x, order="C") for name, x in state.items()}


def save(owner: State, path: StrPath, notes: Mapping[str, str] | None, frozen: bool) -> None:
    with replacing(path) as draft:
        state = state_of(owner)
        left_out = {} if frozen else {k: _digest(state.pop(k)) for k in sorted(_frozen(owner))}
        write(owner, state, draft, notes, left_out)


def _frozen(owner: State) -> set[str]:
    tensors, groups = members(owner.model), owner.link.optimizer.param_groups if owner.link else ()
    weights = set(map(id, owner.model.parameters()))
    unlisted = weights - {id(x) for group in groups for x in group["params"]} if groups else set()
    frozen = (k for k, x in tensors.items() if id(x) in (unlisted if x.requires_grad else weights))
    return onnx_state.constants(owner.model, tensors).union(frozen)


def _digest(x: NDArray) -> str:
    digest = hashlib.sha256(f"{x.dtype.name} {x.shape} ".encode())
    digest.update(np.ravel(x).view(np.uint8).data)
    return digest.hexdigest()


def write(
    owner: State,
    state: Tensors,
    path: Path,
    notes: Mapping[str, str] | None = None,
    left_out: Mapping[str, str] | None = None,
) -> None:
    optimizer = optimizer_state.described(owner.link) if owner.link else ""
    header = {"format": FORMAT, "version": str(VERSION), "optimizer": optimizer}
    if owner.link and not owner.link.algorithm:
        header[traced_state.NOTE] = traced_state.note(owner.link, members(owner.model))
    if left_out:
        header[_LEFT_OUT] = json.dumps(left_out)
    try:
        save_file(state, path, {**(notes or {}), **header})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    flush(path)  # before anything is renamed


@contextmanager
def _opened(path: StrPath) -> Iterator[Any]:
    with accessing("read", path):
        if Path(path).exists() and not Path(path).is_file():
            raise Error(f"{path} is a folder or a device, and no safetensors file.")
        Path(path).open("rb").close()  # safetensors would not say why it cannot
        try:
            with safe_open(path, "np", backend="pread") as file:
                yield file
        except SafetensorError as error:
            raise Error(f"{path} is truncated, damaged or no safetensors file ({error}).") from None


def _check_version(path: StrPath, header: Mapping[str, str]) -> None:
    """A file without a version, as plain safetensors writes it, is of version 1."""
    version = header.get("version", "1") if header.get("format") == FORMAT else "1"
    if version not in map(str, range(1, VERSION + 1)):
        raise Error(
            f"{path} has format version {version[:20]}, and this tilegrad reads up to "
            f"{VERSION}. Upgrade tilegrad: the file is from a newer one."
        )


def _types_in(path: StrPath, file: Any) -> dict[str, Value]:
    types = {}
    for name in file.keys():  # noqa: SIM118
        if (code := (tensor := file.get_slice(name)).get_dtype()) not in _TYPES:
            raise Error(f"{path} has {name} in the type {code}, which no state can have.")
        types[name] = Value(tensor.get_shape(), _TYPES[code])
    return types


def _read(owner: State, path: StrPath, file: Any) -> tuple[Tensors, list[str]]:
    """The state, and the names of what is our own in it. Only a tensor that fits is read."""
    _check_version(path, header := file.metadata() or {})
    link, tensors, found = owner.link, members(owner.model), _types_in(path, file)
    to_numpy, count = owner.frontend.to_numpy, owner.replicas - 1
    found, unknown_then = onnx_state.migrated(owner.model, tensors, found)
    absent = {*_left_out(path, header, {k: to_numpy(x) for k, x in tensors.items()}), *unknown_then}
    expected: dict[str, Value] = {
        k: Array(to_numpy(x)) for k, x in tensors.items() if k not in absent
    }
    own = {k + _REPLICAS: Value((count, *x.shape), x.dtype) for k, x in expected.items()}
    own[_LOSS_SCALE] = Array(FIRST_ADAPTATION)
    expected[RANDOM_STATE] = Array(owner.random_state)
    if link is None:  # inference takes the weights of any training
        unused = {k for k in found if k in own or k.startswith("optimizer.")} - expected.keys()
        found = {name: like for name, like in found.items() if name not in unused}
    else:
        settings = optimizer_state.settings(link)
        expected |= {name: Array(x) for name, x in settings.items()}
        ours = optimizer_state.described(link)
        if (theirs := header.get("optimizer") or ours) != ours:
            raise Error(f"{path} is for the optimizer '{theirs[:200]}', and this one is '{ours}'.")
        _check(path, {name: like for name, like in found.items() if name in expected}, expected)
        stored = {name: file.get_tensor(name) for name in settings}
        if link.algorithm:
            for types in optimizer_state.types_under(link, tensors, stored, found):
                expected |= types if types.keys() & found else {}  # a frozen weight has none
        else:  # whose state may have any shape
            rows = _rows(owner, path, header).items()
            expected |= {k: found.get(k, Array(np.zeros(()))) for k, x in rows if x[2] != "plain"}
    own = {name: like for name, like in own.items() if name in found}
    _check(path, found, expected | own)
    return {name: _tensor(file, name, like) for name, like in found.items()}, list(own)


def _rows(owner: State, path: StrPath, header: Mapping[str, str]) -> dict[str, traced_state.Row]:
    assert owner.link
    try:
        return traced_state.rows_in(header[traced_state.NOTE], owner.link, members(owner.model))
    except (KeyError, RecursionError, TypeError, ValueError):
        raise Error(
            f"{path} lacks the metadata {traced_state.NOTE}, or has it damaged, or for other "
            "weights or groups than this optimizer's."
        ) from None


def _tensor(file: Any, name: str, like: Value) -> NDArray:
    np.empty(
        fixed_shape(like.shape), like.dtype
    )  # raises MemoryError where safetensors would panic
    return np.asarray(file.get_tensor(name), like.dtype)


def _left_out(path: StrPath, header: Mapping[str, str], present: Tensors) -> Collection[str]:
    """The frozen weights that the file only names. The model must have the same."""
    try:
        digests = dict(json.loads(header.get(_LEFT_OUT, "{}")))
    except (RecursionError, TypeError, ValueError):
        raise Error(f"{path} is damaged: its list of frozen weights cannot be read.") from None
    for name, digest in digests.items():
        if name not in present or _digest(present[name]) != digest:
            raise Error(
                f"{path} leaves out the frozen weight {name}, and this model's is not the one that "
                "it was saved with. Load the same pretrained weights first."
            )
    return digests.keys()


@holding_ctrl_c()
def load(owner: State, path: StrPath) -> dict[str, str]:
    """Checks everything before it changes anything. Gives the file's notes."""
    with _opened(path) as file:
        (state, own), header = _read(owner, path, file), file.metadata() or {}
    frontend, link, tensors = owner.frontend, owner.link, members(owner.model)
    for name in tensors.keys() & state:
        frontend.to_numpy(tensors[name])[...] = state.pop(name)
    frontend.mark_written(list(tensors.values()))
    if link and link.algorithm:
        optimizer_state.restore(link, tensors, state)
    elif link:
        traced_state.restore(link, tensors, _rows(owner, path, header), state)
    owner.random_state[:] = state[RANDOM_STATE]
    if owner.process is not None:
        owner.random_state[1] %= STEPS_OF_A_PROCESS
        owner.random_state[1] += owner.process * STEPS_OF_A_PROCESS
    for name in owner.own.keys() - own:  # they start anew
        del owner.own[name]
    for name in own:
        owner.kept(name, state[name])[...] = state[name]
    return {
        key: text
        for key, text in header.items()
        if key not in (*_OWN_NOTES, _LEFT_OUT, traced_state.NOTE)
    }


def _check(path: StrPath, found: Mapping[str, Value], expected: Mapping[str, Value]) -> None:
    def some(names: Collection[str]) -> str:
        return ", ".join(sorted(names)[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)

    faults = [
        f"{name} is {found[name]} there and {like} here"
        for name, like in expected.items()
        if name in found and (found[name].shape, found[name].dtype) != (like.shape, like.dtype)
    ][:3]
    if missing := expected.keys() - found:
        faults.append(f"missing are {some(missing)}")
    if unexpected := found.keys() - expected:
        faults.append(f"unexpected are {some(unexpected)}")
    if faults:
        raise Error(f"{path} does not match this model and optimizer: {'; '.join(faults)}.")
