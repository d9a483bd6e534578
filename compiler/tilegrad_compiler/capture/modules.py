"""Lets a recorded function run a model, and leaves the model as it was."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tilegrad_compiler.capture.attributes import noting_reads, restored
from tilegrad_compiler.capture.recorder import Recorder, Tensor
from tilegrad_compiler.errors import Error


def member_places(model: Any) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each parameter's and buffer's name, with the table and the key that hold it."""
    for path, module in model.named_modules():
        for table in (module._parameters, module._buffers):
            for key, tensor in table.items():
                if tensor is not None:
                    yield f"{path}.{key}".lstrip("."), table, key


def members(model: Any) -> dict[str, Any]:
    """Parameters and buffers, each under the first of its names."""
    found: dict[int, tuple[str, Any]] = {}
    for name, table, key in member_places(model):
        found.setdefault(id(table[key]), (name, table[key]))
    return dict(found.values())


@contextmanager
def standing_in(recorder: Recorder, model: Any) -> Iterator[None]:
    modules, places = dict(model.named_modules()), list(member_places(model))
    recorder.caller_names = {id(module): path for path, module in modules.items()}
    with restored(modules.values()):
        for _, table, key in places:
            table[key] = recorder.state_of(table[key]).stand_in
        before = [table[key] for _, table, key in places]
        with noting_reads(modules, recorder.here) as recorder.reads:
            yield
        pairs = zip(places, before, strict=True)
        changes = [(name, old, table.get(key)) for (name, table, key), old in pairs]
        of_parameters = {id(module._parameters) for module in modules.values()}
        names = {name for name, table, _ in places if id(table) in of_parameters}
        _follow_assignments(recorder, changes, names)
        _check_attributes(recorder)
        _check_new_parameters(recorder, model, [*before, *(new for _, _, new in changes)])


def _follow_assignments(
    recorder: Recorder, members: Iterable[tuple[str, Tensor, Tensor | None]], parameters: set[str]
) -> None:
    """A buffer that `forward` assigns anew carries its value to the next step."""
    writes = []
    for name, old, new in members:
        if new is None or repr(recorder.type_of(new)) != repr(recorder.type_of(old)):
            kind = "Parameter" if name in parameters else "Buffer"
            how = "removed from" if new is None else "reassigned within"
            raise Error(f"{kind} {name} is {how} the model. It must keep its shape and type.")
        if new is not old:
            recorder.note_sharing(recorder.alias_of(old), new)
            writes.append((recorder.alias_of(old), recorder.read(new)))
    recorder.check_sharing()
    for alias, value in writes:  # after all reads, for buffers that trade places
        alias.write(value, with_gradient=False)


def _check_new_parameters(recorder: Recorder, model: Any, members: list[Tensor]) -> None:
    known = {id(x) for x in (*members, *(source.host for source in recorder.state.values()))}
    for name, parameter in model.named_parameters():
        if id(parameter) not in known and recorder.builder.known(recorder.read(parameter)) is None:
            raise Error(
                f"`forward` creates the parameter {name}, so every step would create it anew. "
                "Call the model once before making its optimizer, or use a lazy layer."
            )


def _check_attributes(recorder: Recorder) -> None:
    for table, key, old, name, _, module in recorder.reads:
        if module is None:  # an inner entry, which is listed only if it is unchanged
            continue
        new = table.get(key, module._buffers.get(key))
        if isinstance(new, recorder.tensor_type):
            changed = new is not old and recorder.builder.known(recorder.read(new)) is None
        else:
            changed = isinstance(new, (bool, int, float)) and new != old
        if changed:
            warnings.warn(
                f"forward reads and then changes {name}, but it is traced once, so every step sees "
                "the present value. Keep such state in a buffer (register_buffer).",
                stacklevel=2,
            )
