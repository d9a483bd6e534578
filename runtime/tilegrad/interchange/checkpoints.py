"""The state file: safetensors, keyed by the names of the training graph's inputs.

docs/export.md has the format. Files of every earlier version must go on loading.
"""

from __future__ import annotations

import stat
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from tilegrad.interchange import optimizer_state
from tilegrad.interchange.writing import StrPath, replacing
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.values import Array, Value
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.gradients import FIRST_ADAPTATION

if TYPE_CHECKING:
    from tilegrad.session.session import Session

FORMAT, VERSION = "tilegrad", 1
RANDOM_STATE = "random_state"
_REPLICAS, _LOSS_SCALE = ".replicas", "optimizer.loss_scale_adaptation"
_STEPS_OF_A_PROCESS = 2**40

Tensors = dict[str, NDArray]


def members(model: Any) -> dict[str, Any]:
    """Parameters and buffers, each under the first of its names, as a trace has them."""
    found: dict[int, tuple[str, Any]] = {}
    for path, module in model.named_modules():
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                found.setdefault(id(tensor), (f"{path}.{key}".lstrip("."), tensor))
    return dict(found.values())


def state_of(session: Session) -> Tensors:
    """The arrays share storage with the model and the optimizer."""
    tensors = members(session._model)
    state = {name: session._frontend.to_numpy(x) for name, x in tensors.items()}
    if link := session._link:
        state |= optimizer_state.settings(link) | optimizer_state.moments(link, tensors)
    state |= {RANDOM_STATE: session.random_state, **session.stores.own}
    return {name: np.asarray(x, order="C") for name, x in state.items()}


def save(session: Session, path: StrPath, notes: Mapping[str, str] | None = None) -> None:
    with replacing(path) as draft:
        write(session, state_of(session), draft, notes)


def write(
    session: Session, state: Tensors, path: Path, notes: Mapping[str, str] | None = None
) -> None:
    optimizer = optimizer_state.described(session._link) if session._link else ""
    header = {"format": FORMAT, "version": str(VERSION), "optimizer": optimizer}
    permissions = stat.S_IMODE(path.stat().st_mode)
    try:
        save_file(state, path, {**(notes or {}), **header})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(permissions)  # safetensors would make the file private


def read(path: StrPath) -> tuple[Tensors, dict[str, str]]:
    """A file without a version, as plain safetensors writes it, is of version 1."""
    try:
        Path(path).open("rb").close()
        with safe_open(path, "np") as file:
            header = file.metadata() or {}
            version = header.get("version", "1") if header.get("format") == FORMAT else "1"
            if not version.isdecimal() or int(version) > VERSION:
                raise Error(
                    f"{path} has format version {version}, and this tilegrad reads up to "
                    f"{VERSION}. Upgrade tilegrad: the file is from a newer one."
                )
            return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from None
    except (SafetensorError, TypeError) as error:
        raise Error(f"{path} is truncated, damaged or no safetensors file ({error}).") from None


def load(session: Session, path: StrPath) -> dict[str, str]:
    """Checks everything before it changes anything. Gives the file's metadata."""
    state, header = read(path)
    frontend, link, tensors = session._frontend, session._link, members(session._model)
    expected: dict[str, Value] = {k: Array(frontend.to_numpy(x)) for k, x in tensors.items()}
    count = session._options.replication_factor - 1
    own = {k + _REPLICAS: Value((count, *x.shape), x.dtype) for k, x in expected.items()}
    own[_LOSS_SCALE] = Array(FIRST_ADAPTATION)
    expected[RANDOM_STATE] = Array(session.random_state)
    if link is None:  # inference takes the weights of any training
        unused = {k for k in state if k in own or k.startswith("optimizer.")} - expected.keys()
        state = {name: x for name, x in state.items() if name not in unused}
    else:
        expected |= {name: Array(x) for name, x in optimizer_state.settings(link).items()}
        ours = optimizer_state.described(link)
        if (theirs := header.get("optimizer") or ours) != ours:
            raise Error(f"{path} is for the optimizer '{theirs}', and this one is '{ours}'.")
        _check(path, {name: x for name, x in state.items() if name in expected}, expected)
        for types in optimizer_state.types_under(link, tensors, state):
            expected |= types if types.keys() & state else {}  # a frozen weight has none
    own = {name: like for name, like in own.items() if name in state}
    _check(path, state, expected | own)

    for name, tensor in tensors.items():
        frontend.to_numpy(tensor)[...] = state[name]
    frontend.mark_written(list(tensors.values()))
    if link:
        optimizer_state.restore(link, tensors, state)
    session.random_state[:] = state[RANDOM_STATE]
    if (processes := session._options.Distributed).numProcesses > 1:
        session.random_state[1] %= _STEPS_OF_A_PROCESS
        session.random_state[1] += processes.processId * _STEPS_OF_A_PROCESS
    if session.stores.own.keys() - own:  # they start anew, and programs are bound to them
        session.stores.own.clear()
        session.variants.clear()
    for name in own:
        session.stores.kept(name, state[name])[...] = state[name]
    return header


def _check(path: StrPath, state: Tensors, expected: Mapping[str, Value]) -> None:
    def some(names: Collection[str]) -> str:
        return ", ".join(sorted(names)[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)

    faults = [
        f"{name} is {Array(state[name])} there and {like} here"
        for name, like in expected.items()
        if name in state and (state[name].shape, state[name].dtype) != (like.shape, like.dtype)
    ][:3]
    if missing := expected.keys() - state:
        faults.append(f"missing are {some(missing)}")
    if unexpected := state.keys() - expected:
        faults.append(f"unexpected are {some(unexpected)}")
    if faults:
        raise Error(f"{path} does not match this model and optimizer: {'; '.join(faults)}.")
