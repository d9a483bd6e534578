"""Every eager operator, in each of its forms, against PyTorch, finite differences and compiled."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from runtime.eager.eager_judge import check_against_pytorch, check_everything, listed, run, same
from runtime.eager.eager_operator_rows import ROWS, Fixed, solvable
from tilegrad import eager
from tilegrad.eager._ops.registry import PUBLIC


def arrays_in(node):
    if isinstance(node, dict):
        node = list(node.values())
    if type(node) in (tuple, list):
        return [array for item in node for array in arrays_in(item)]
    return [node] if isinstance(node, np.ndarray) else []


def filled(T, node, tensors):
    if isinstance(node, dict):
        return {key: filled(T, item, tensors) for key, item in node.items()}
    if type(node) in (tuple, list):
        return type(node)(filled(T, item, tensors) for item in node)
    if isinstance(node, Fixed):
        return T.tensor(node.array)
    if isinstance(node, str) and node == "float64":
        return T.float64
    return next(tensors) if isinstance(node, np.ndarray) else node


def owners(T):
    return {"torch": T, "Tensor": T.Tensor, "F": T.nn.functional, "linalg": T.linalg}


def forms(name):
    """Where an operator is found. A bare name means the function and the method."""
    if "." in name:
        return [name]
    return [f"torch.{name}"] * (name in PUBLIC) + [f"Tensor.{name}"] * hasattr(eager.Tensor, name)


def calling(form, row):
    owner, name = form.split(".")

    def function(T, *tensors):
        args, kwargs = filled(T, (row.args, row.kwargs), iter(tensors))
        if re.fullmatch(r"[a-z].*_", name):
            args = (target := args[0].clone(), *args[1:])
            assert getattr(owners(T)[owner], name)(*args, **kwargs) is target
            return target
        return getattr(owners(T)[owner], name)(*args, **kwargs)

    return function


def label(row):
    return row.name


@pytest.mark.parametrize("row", ROWS, ids=label)
def test_value_gradients_and_compiled_form(row):
    first, *others = forms(row.name)
    arrays = arrays_in((row.args, row.kwargs))
    check_everything(calling(first, row), arrays)
    for form in others:
        check_against_pytorch(calling(form, row), arrays)


@pytest.mark.parametrize("dtype", ["int64", "float16", "float32"])
def test_no_element_type_gives_a_wrong_number(dtype):
    """What PyTorch refuses is refused, or else is what it gives in double precision."""
    for row in ROWS:
        function, arrays = calling(forms(row.name)[0], row), arrays_in((row.args, row.kwargs))
        scale = 100 if dtype == "int64" else 1
        narrow = [(a * scale).astype(dtype) if a.dtype.kind == "f" else a for a in arrays]
        try:
            ours = listed(function(eager, *map(eager.tensor, narrow)))
        except RuntimeError:
            if dtype != "int64":
                with pytest.raises(RuntimeError):
                    function(torch, *map(torch.tensor, narrow))
            continue
        try:
            theirs = listed(function(torch, *map(torch.tensor, narrow)))
        except RuntimeError:
            wide = [b.astype(a.dtype) for a, b in zip(arrays, narrow, strict=True)]
            theirs = listed(function(torch, *map(torch.tensor, wide)))
        tolerance = 1e-2 if dtype == "float16" else 1e-4
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(
                a.tolist(), b.tolist(), tolerance, tolerance, err_msg=row.name
            )


IN_PLACE = [row for row in ROWS if "." not in row.name and hasattr(eager.Tensor, f"{row.name}_")]


@pytest.mark.parametrize("row", IN_PLACE, ids=label)
def test_in_place_form_agrees_with_pytorch_or_both_refuse(row):
    function, arrays = calling(f"Tensor.{row.name}_", row), arrays_in((row.args, row.kwargs))

    def out_of_place(T, *tensors):  # PyTorch cannot differentiate all of its in-place forms
        return calling(f"Tensor.{row.name}", row)(T, *tensors).to(function(T, *tensors).dtype)

    try:
        function(torch, *map(torch.tensor, arrays))
    except RuntimeError:
        with pytest.raises(RuntimeError):
            function(eager, *map(eager.tensor, arrays))
    else:
        same(run(eager, function, arrays)[::2], run(torch, out_of_place, arrays)[::2])


@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_of_a_symmetric_matrix(upper):
    def factor(T, x):
        return T.linalg.cholesky(x @ x.T, upper=upper)

    check_everything(factor, [solvable(3, 3)])
    x = eager.tensor(solvable(3, 3))
    same((x @ x.T).cholesky(upper), factor(eager, x))


def public_operators():
    """Each operator with all its names. An in-place form goes with the plain one."""
    found = {}
    for owner, space in owners(eager).items():
        for name in getattr(space, "__all__", None) or vars(space):
            member = inspect.getattr_static(space, name)
            if inspect.isfunction(member) and not re.match(r"_[a-z]", name):
                found.setdefault(inspect.unwrap(member), set()).add(f"{owner}.{name}")
    return found.values()


def test_every_operator_has_a_row_or_a_test_of_its_own():
    rows = {form for row in ROWS for form in forms(row.name)}
    text = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))

    def is_tested(form):
        return form in rows or re.search(rf"\.{form.split('.')[1]}\(", text)

    protocols = re.compile(r"Tensor\.__\w+__")  # Python calls these; test_eager_tensors does
    untested = [names for names in public_operators() if not any(map(is_tested, names))]
    assert [names for names in untested if not all(map(protocols.fullmatch, names))] == []


def test_every_name_is_pytorchs():
    spaces = [
        "",
        "cuda",
        "nn",
        "nn.functional",
        "nn.init",
        "nn.utils",
        "linalg",
        "autograd",
        "optim",
    ]
    for path in [*spaces, "optim.lr_scheduler", "autograd.function", "autograd.profiler"]:
        ours, theirs = (eval(f"T.{path}".rstrip("."), {"T": T}) for T in (eager, torch))
        own = ["OnnxModule"] if path == "nn" else []
        assert [name for name in ours.__all__ if not hasattr(theirs, name)] == own
    for ours, theirs in [(eager.Tensor, torch.Tensor), (eager.nn.Module, torch.nn.Module)]:
        assert [name for name in dir(ours) if name[0] != "_" and not hasattr(theirs, name)] == []
