"""`Tensor.data` and the unsafe splits, through which a model writes unseen by autograd."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad_compiler.capture.aliases import Alias
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.stand_ins import DataUse, StandIns
from tilegrad_compiler.core.values import op
from tilegrad_compiler.errors import Error


def get_data(recorder: StandIns, x: Tensor) -> Tensor:
    alias = recorder.alias_of(data := x.data)
    version = alias.root.version

    def changes(saved: Tensor) -> bool:
        return alias.root.version > version and private.share_storage(saved, data)

    _note(recorder, changes)
    return data


def set_data(recorder: StandIns, x: Tensor, new: Tensor) -> None:
    """Gives `x` other elements. Its views, and an earlier `x.data`, keep the old ones."""
    _require_alike(x, new)
    alias, value = recorder.alias_of(x), recorder.read(new)
    if alias.parent:
        recorder.bind(x, alias := Alias(op.StraightThrough(value, alias.read())))
    else:
        alias.part_from_views(recorder.aliases())
        alias.write(value, with_gradient=False)
    recorder.note_sharing(alias, new)
    _note(recorder, lambda saved: saved is x)


def with_data(recorder: StandIns, x: Tensor, new: Tensor) -> Tensor:
    """What `x.data = new` makes of `x`, as another tensor. It shares the storage of `new`."""
    result = new.detach()
    if x.requires_grad:
        _require_alike(x, new)
        value = op.StraightThrough(recorder.read(new), recorder.read(x))
        recorder.bind(result, Alias(value, recorder.alias_of(new), detached=True))
        with recorder.paused():
            result.requires_grad_()
    _note(recorder, lambda saved: saved is x)
    return result


def _require_alike(x: Tensor, new: Tensor) -> None:
    if (x.shape, x.dtype) != (new.shape, new.dtype):
        raise Error("Assigning to `.data` in `forward` must keep the tensor's shape and type.")


def view_unsafely(recorder: StandIns, x: Tensor, size: Sequence[int]) -> Tensor:
    view: Tensor = torch.ops.aten._unsafe_view(x, size)
    _share(recorder, view, get_data(recorder, x).view(size))
    return view


def _share(recorder: StandIns, piece: Tensor, data: Tensor) -> None:
    recorder.bind(piece, Alias(recorder.read(piece), recorder.alias_of(data), detached=True))


def split_unsafely(name: str, recorder: StandIns, /, *args: Any, **kwargs: Any) -> Any:
    """The pieces share the tensor's elements, but not its later gradient path.

    PyTorch's own recurrent cells never read the whole again, and do not come here.
    """
    x, *rest = args or [kwargs.pop("input")]
    pieces = getattr(x, f"unsafe_{name}")(*rest, **kwargs)
    dim = rest[1] if len(rest) > 1 else kwargs.get("dim", 0)
    views = get_data(recorder, x).split([piece.size(dim) for piece in pieces], dim)
    for piece, view in zip(pieces, views, strict=True):
        _share(recorder, piece, view)
    return pieces


def _note(recorder: StandIns, changes: Callable[[Tensor], bool]) -> None:
    location = str(recorder.builder.origin)
    recorder.data_uses.append(DataUse(private.next_node_number(), changes, location))


def refuse_changes_to_saved(uses: list[DataUse], last_nodes: Iterable[Any]) -> None:
    """PyTorch's backward pass would read the new elements, and ours the old."""
    waiting = list(seen := set(last_nodes) - {None})
    while waiting:
        node = waiting.pop()
        waiting += (new := {before for before, _ in node.next_functions} - seen - {None})
        seen |= new
        later = [use for use in uses if use.next_node > private.node_number(node)]
        for saved in private.saved_tensors(node) if later else ():
            if use := next((use for use in later if use.changes(saved)), None):
                raise Error(
                    f"This changes, unseen by autograd, a tensor that {node.name()} needs, so "
                    "PyTorch's gradient would not be that of the forward pass. Give the earlier "
                    "operator a clone() of the tensor, or make the change before it.",
                    use.location,
                )
