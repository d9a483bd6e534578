"""Backward passes. The fixture `T` runs each test on PyTorch too."""

import gc
import threading
import warnings
import weakref

import numpy as np
import pytest

from runtime.eager.eager_judge import same
from tilegrad import eager


def leaf(T, *values):
    return T.tensor(values, dtype=T.float64, requires_grad=True)


def test_gradients_add_up_over_uses_and_over_passes(T):
    x, y = leaf(T, 1, 2), leaf(T, 3, 5)
    shared = x + y
    assert (shared + shared * 2 + x * y).sum().backward() is None
    assert (x.grad.tolist(), y.grad.tolist()) == ([6, 8], [4, 5])
    first = x.grad
    x.backward(T.tensor([1, 1]))
    assert x.grad is first and first.tolist() == [7, 9]


def test_grad_shares_storage_with_nothing(T):
    x, y, seed = leaf(T, 1), leaf(T, 2), T.ones(1, dtype=T.float64)
    (x + y).backward(seed)
    x.grad.mul_(5)
    assert (y.grad.item(), seed.item()) == (1, 1)


def test_several_roots_may_repeat_and_depend_on_each_other(T):
    x, one = leaf(T, 2), T.ones(1, dtype=T.float64)
    square = x * x
    T.autograd.backward([square, square, square * x], [one, None, 10 * one])
    assert x.grad.item() == 4 + 4 + 120
    T.autograd.backward(x * 3, one)
    T.autograd.backward([x * 5, x * 7])
    assert x.grad.item() == 128 + 15


def test_backward_can_be_limited_to_some_inputs(T):
    x, y = leaf(T, 2), leaf(T, 3)
    middle = y * 2
    (x * middle).backward(inputs=[x, middle])
    assert (x.grad.item(), middle.grad.item(), y.grad) == (6, 2, None)


def test_calls_that_make_no_sense_are_refused(T):
    x, plain = leaf(T, 1, 2), T.ones(1)
    for message, call in [
        ("does not require grad", plain.backward),
        ("does not require grad", lambda: T.autograd.backward([x.sum(), plain * 2])),
        ("does not require grad", lambda: T.autograd.grad(x.sum(), plain)),
        ("does not require grad", lambda: T.autograd.grad(plain, x)),
        ("only for scalar outputs", lambda: T.autograd.backward([x + 1], [None])),
        ("Mismatch in shape", lambda: T.autograd.grad(x.sum(), x, T.ones(2))),
        ("not have been used", lambda: T.autograd.grad(x.sum(), (x * 2))),
        ("leaf variables", lambda: (x * 2).requires_grad_(False)),
        ("floating point", lambda: T.tensor([1], requires_grad=True)),
        ("requires_grad=False", plain.retain_grad),
        ("doesn't require gradient", lambda: plain.register_hook(print)),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


def test_unused_inputs(T):
    x, unused = leaf(T, 1), leaf(T, 2)
    used, missing = T.autograd.grad(x * 3, [x, unused], allow_unused=True)
    assert (used.item(), missing) == (3, None)
    assert T.autograd.grad(x * 3, [unused], materialize_grads=True)[0].item() == 0


def test_unused_outputs_and_indices_carry_no_gradient(T):
    x = leaf(T, 1, 5, 3, 4)
    largest = x.max(0, True).indices
    (x.chunk(2)[1] * 3 + largest.double()).sum().backward()
    assert x.grad.tolist() == [0, 0, 3, 3] and not largest.requires_grad


def test_grad_stops_at_its_inputs_and_leaves_no_trace(T):
    x, seen = leaf(T, 1, 2), []
    x.register_hook(seen.append)
    left, right = x.chunk(2)
    found = T.autograd.grad(left - 4 * right, (left, right), create_graph=True)
    assert [g.item() for g in found] == [1, -4] and seen == [] and x.grad is None


def test_derivatives_of_any_order(T):
    x = leaf(T, 0.5)
    y = x.sin() * x.exp()
    for _ in range(4):
        (y,) = T.autograd.grad(y, x, create_graph=True)
    same(y, -4 * x.sin() * x.exp())


@pytest.mark.filterwarnings("ignore:Using backward")
def test_create_graph_makes_grad_differentiable_and_replaces_it(T):
    x, y = leaf(T, 2), leaf(T, 3)
    (x**3 * y).backward(create_graph=True)
    first = x.grad
    assert [g.item() for g in T.autograd.grad(first, (x, y), retain_graph=True)] == [36, 12]
    (x * y).backward(create_graph=True)
    assert x.grad is not first and (first.item(), x.grad.item()) == (36, 39)
    first.backward()
    assert y.grad.item() == 8 + 2 + 12


def test_learning_through_steps_of_gradient_descent(T):
    start, rate = leaf(T, 1), leaf(T, 0.25)
    x = start
    for _ in range(3):
        x = x - rate * T.autograd.grad(x * x, x, create_graph=True)[0]
    x.backward()
    assert (start.grad.item(), rate.grad.item()) == (0.5**3, -6 * 0.5**2)


def test_a_second_derivative_passes_through_a_saved_result(T):
    x = leaf(T, 0)
    y = x.exp()
    (slope,) = T.autograd.grad(y, x, create_graph=True)
    assert T.autograd.grad(slope * 3, y)[0].item() == 3


def test_a_second_pass_needs_retain_graph_if_anything_was_saved(T):
    x = leaf(T, 2)
    for y in (x * x, 2 * x, x.exp()):
        y.backward(retain_graph=True)
        T.autograd.grad(y, x)
        with pytest.raises(RuntimeError, match="graph a second time"):
            y.backward()
    x.grad = None
    linear = (x + 1).view(1, 1).mean()
    linear.backward()
    linear.backward()
    assert x.grad.item() == 2


def test_saved_tensors_are_freed_by_the_backward_pass():
    hidden = leaf(eager, 1, 2) + 1
    storage, loss = weakref.ref(hidden._array), hidden.sin().sum()
    del hidden
    loss.backward(retain_graph=True)
    assert storage() is not None
    loss.backward()
    assert storage() is None


def test_a_deep_chain_needs_no_recursion():
    x = leaf(eager, 1)
    y = x
    for _ in range(100_000):
        y = -y
    y.backward()
    del y
    assert x.grad.item() == 1


def test_tensor_hooks_run_in_order_and_can_be_removed(T):
    x, calls = leaf(T, 1), []
    y = x * 2
    x.register_hook(lambda g: calls.append(("leaf", g.item())))
    tripling = y.register_hook(lambda g: g * 3)
    y.register_hook(lambda g: calls.append(("result", g.item())))
    (y + y).backward(retain_graph=True)
    tripling.remove()
    y.backward()
    assert calls == [("result", 6), ("leaf", 12), ("result", 1), ("leaf", 2)]
    assert x.grad.item() == 14


def test_hooks_on_one_of_several_outputs_and_on_a_layer(T):
    x, seen = leaf(T, 1, 2), []
    first, second = T.nn.BatchNorm1d(2, eps=1e-30).double().eval()(x[None])[0].unbind()
    first.register_hook(lambda g: seen.append(g.item()))
    second.register_hook(lambda g: g * 5)
    (first * 2 + second).backward()
    assert seen == [2] and x.grad.tolist() == [2, 5]


def test_hooks_may_run_other_backward_passes(T):
    a, b, c, order = leaf(T, 1), leaf(T, 1), leaf(T, 1), []
    result, inner = a * 2, c * 2
    result.register_hook(lambda g: order.append("result") or inner.backward())
    a.register_hook(lambda g: order.append("a") or b.backward())
    b.register_hook(lambda g: order.append("b"))
    c.register_hook(lambda g: order.append("c"))
    result.backward()
    assert order == ["result", "c", "a", "b"]


def test_a_failing_or_misshapen_hook_is_an_error(T):
    x = leaf(T, 1)
    with x.register_hook(lambda g: 1 // 0), pytest.raises(ZeroDivisionError):
        (x * 2).backward()
    with x.register_hook(lambda g: g.repeat(2)), pytest.raises(RuntimeError, match="the size"):
        (x * 2).backward()
    assert T.is_grad_enabled() and x.grad is None


def test_hooks_of_tensors_without_gradients_are_not_called(T):
    x, plain = leaf(T, 1), T.ones(1, requires_grad=True)
    plain.register_hook(lambda g: 1 // 0)
    (x * plain.requires_grad_(False)).backward()
    assert plain.grad is None


def test_node_hooks(T):
    x, y, seen = leaf(T, 2), leaf(T, 3).detach(), []
    z = x * y
    z.grad_fn.register_prehook(lambda outputs: (outputs[0] * 10,))
    z.grad_fn.register_hook(lambda inputs, outputs: seen.extend([*inputs, *outputs]))
    z.backward()
    assert [g if g is None else g.item() for g in seen] == [30, None, 10]


def test_cycles_through_hooks_are_collected_and_leave_the_graph_whole(T):
    x = leaf(T, 1)
    middle = x * 2
    middle.retain_grad()
    result, cycle = middle / 4, [middle]
    cycle.append(cycle)
    other = x + 1
    other.register_hook(lambda g, held=other: None)
    gone = [weakref.ref(middle), weakref.ref(other)]
    del middle, cycle, other
    gc.collect()
    result.backward()
    assert x.grad.item() == 0.5
    assert T is not eager or [ref() for ref in gone] == [None, None]


def test_retain_grad_accumulates_once_and_follows_writes(T):
    x = leaf(T, 3)
    hidden = x + 1
    assert hidden.retain_grad() is None and hidden.retain_grad() is x.retain_grad()
    hidden.mul_(2)
    for _ in range(2):
        (hidden * hidden).backward(retain_graph=True)
    assert (hidden.grad.item(), x.grad.item(), hidden.retains_grad) == (32, 64, True)


def test_grad_can_be_assigned_if_it_fits(T):
    x = leaf(T, 1, 2)
    x.grad = T.ones_like(x) / 2
    x.sum().backward()
    assert x.grad.tolist() == [1.5, 1.5]
    for misfit in (T.ones(3).double(), T.ones(2).long(), x):
        with pytest.raises(RuntimeError):
            x.grad = misfit


def test_requires_grad_spreads_and_can_be_set(T):
    x = T.ones(2)
    assert not (x + x).requires_grad and (x + x).grad_fn is None
    x.requires_grad = True
    assert (x + T.ones(2)).requires_grad and not (x > 0).requires_grad
    assert not x.requires_grad_(False).requires_grad


def test_gradient_modes_nest_decorate_and_belong_to_a_thread(T):
    x = leaf(T, 1)

    @T.no_grad()
    def quiet():
        yield (x * 2).requires_grad
        yield T.enable_grad(lambda: (x * 2).requires_grad)()

    assert [(inside, T.is_grad_enabled()) for inside in quiet()] == [(False, True), (True, True)]
    with T.no_grad():
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append(T.is_grad_enabled()))
        thread.start()
        thread.join()
        with T.enable_grad():
            y = x * 2
        T.set_grad_enabled(True)
        assert T.is_grad_enabled()
    with T.set_grad_enabled(False):
        y.backward()
        assert (x * 2).grad_fn is None
    assert elsewhere == [True] and x.grad.item() == 2 and T.is_grad_enabled()


def test_detach_cuts_later_uses_only(T):
    x = leaf(T, 3)
    hidden = x * 2
    early, cut = hidden + 1, hidden.detach()
    assert hidden.detach_() is hidden and not hidden.requires_grad and cut.grad_fn is None
    (early + hidden * x + cut).backward()
    assert x.grad.item() == 2 + 6 and cut.data_ptr() == hidden.data_ptr()


def describe(node):
    if node is None:
        return "None"
    return f"{type(node).__name__}({', '.join(describe(n) for n, _ in node.next_functions)})"


def test_the_graph_can_be_walked(T):
    x = leaf(T, 1, 2)
    y = ((x + 5) * x.tanh()).mean()
    assert describe(y.grad_fn) == (
        "MeanBackward0(MulBackward0(AddBackward0(AccumulateGrad(), None), "
        "TanhBackward0(AccumulateGrad())))"
    )
    (one, _), (other, _) = (x + x).grad_fn.next_functions
    assert one is other and one.variable is x and y.grad_fn.name() in repr(y)
    second = x.unbind()[1]
    assert (-second).grad_fn.next_functions == ((second.grad_fn, 1),) and second.output_nr == 1


def test_norms_have_a_zero_gradient_at_zero(T):
    for order in (1, 2, 3):
        x = leaf(T, 0, 0)
        x.norm(order).backward()
        assert x.grad.tolist() == [0, 0]


def test_samples_pass_no_gradient(T):
    x = leaf(T, 0.3, 0.7)
    (T.normal(x, x) + T.normal(x) + x.bernoulli()).sum().backward()
    assert x.grad.tolist() == [0, 0] and not x.multinomial(1).requires_grad


def test_anomaly_detection_names_the_forward_call(T):
    x = leaf(T, 0)
    with pytest.warns(UserWarning, match="enabled for debugging"):
        detecting = T.autograd.detect_anomaly()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with detecting, pytest.raises(RuntimeError, match="SqrtBackward0' returned nan"):
            assert T.is_anomaly_enabled()
            (x.sqrt() * 0).backward()
    assert "(x.sqrt() * 0).backward()" in str(caught[-1].message)
    with T.autograd.set_detect_anomaly(True, check_nan=False):
        (x.sqrt() * 0).backward()
    assert np.isnan(x.grad.item()) and not T.is_anomaly_enabled()


def test_an_overwritten_operand_points_to_anomaly_detection(T):
    x, exponent = leaf(T, 2), T.ones(1).double()
    y = x**exponent
    exponent.add_(1)
    with pytest.raises(RuntimeError, match="detect_anomaly"):
        y.backward()
    with T.autograd.set_detect_anomaly(True), pytest.warns(UserWarning, match="PowBackward"):
        with pytest.raises(RuntimeError, match="one of the variables needed"):
            y.backward()
        assert x.grad is None


def test_profiler_lists_operators_and_nodes_in_order():
    x, profiler = leaf(eager, 1), eager.autograd.profiler
    with profiler.profile() as timed:
        with profiler.record_function("forward"):
            y = x * 2 + 4
        y.backward()
    y.exp()
    block, mul, add, *_ = events = timed.function_events
    assert [event.name for event in (block, mul, add)] == ["forward", "aten::mul", "aten::add"]
    assert 0 < mul.time_range.start < mul.time_range.end < add.time_range.start
    inner = mul.cpu_time_total + add.cpu_time_total
    assert block.self_cpu_time_total == pytest.approx(block.cpu_time_total - inner)
    assert sum(total.count for total in timed.key_averages()) == len(events)
    table = timed.key_averages().table(sort_by="cpu_time_total")
    assert "MulBackward0" in table and "aten::exp" not in table
