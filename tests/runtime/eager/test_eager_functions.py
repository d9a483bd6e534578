"""`autograd.Function`, and the checks for writing one."""

import gc
import weakref

import pytest

from runtime.eager.eager_judge import same
from tilegrad import eager


def leaf(T, *values):
    return T.tensor(values, dtype=T.float64, requires_grad=True)


def custom(T, forward, backward, **more):
    methods = {"forward": forward, "backward": backward, **more}
    return type("Custom", (T.autograd.Function,), {k: staticmethod(f) for k, f in methods.items()})


def scaled_product(T, decorate=lambda backward: backward):
    def forward(ctx, a, factor, b):
        assert not T.is_grad_enabled()
        ctx.factor = factor
        ctx.save_for_backward(a, None, b)
        return a * b * factor

    def backward(ctx, g):
        a, nothing, b = ctx.saved_tensors
        return g * b * ctx.factor, nothing, g * a * ctx.factor

    return custom(T, forward, decorate(backward)).apply


def test_a_function_is_differentiable_to_any_order(T):
    a, b = leaf(T, 2, 3), leaf(T, 5, 7)
    y = scaled_product(T)(a, 10, b)
    assert y.grad_fn.name() == "CustomBackward" and len(y.grad_fn.next_functions) == 2
    assert [g.tolist() for g in T.autograd.grad(y.sum(), (a, b))] == [[50, 70], [20, 30]]
    assert T.autograd.gradgradcheck(scaled_product(T), (a, 10, b))


def test_once_differentiable_refuses_the_second_derivative(T):
    x = leaf(T, 3)
    y = scaled_product(T, T.autograd.function.once_differentiable)(x, 1, x)
    (slope,) = T.autograd.grad(y * y, x, create_graph=True)
    assert slope.item() == 108
    with pytest.raises(RuntimeError, match="once_differentiable"):
        slope.backward()


def test_a_saved_output_is_differentiable_and_makes_no_cycle(T):
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return x * 0, y

    def backward(ctx, unused, g):
        assert ctx.saved_tensors[0].output_nr == 1
        return g * ctx.saved_tensors[0]

    function = custom(T, forward, backward).apply
    assert T.autograd.gradgradcheck(lambda x: function(x)[1], leaf(T, 0.5))
    gc.disable()
    try:
        context = weakref.ref(function(leaf(T, 1))[1].grad_fn)
        assert context() is None
    finally:
        gc.enable()


def test_saved_tensors_are_checked_and_freed(T):
    x = leaf(T, 2)
    y = scaled_product(T)(x, 1, factor := x + 1)
    factor.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.backward()
    (y := scaled_product(T)(x, 1, x)).backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()
    with pytest.raises(TypeError):
        custom(T, lambda ctx, x: ctx.save_for_backward(3) or x * 1, None).apply(x)


def test_needs_input_grad_and_optional_arguments(T):
    def forward(ctx, x, weight, bias=None):
        assert ctx.needs_input_grad[:2] == (False, True)
        ctx.save_for_backward(x)
        return x * weight + (0 if bias is None else bias)

    def backward(ctx, g):
        return None, g * ctx.saved_tensors[0], g if len(ctx.needs_input_grad) > 2 else None

    function, x, weight, bias = custom(T, forward, backward), T.ones(2) * 3, leaf(T, 1), leaf(T, 1)
    (function.apply(x, weight) + function.apply(x, weight, bias)).sum().backward()
    assert (weight.grad.item(), bias.grad.item()) == (12, 2)  # and broadcasting is undone


def test_keywords_and_setup_context(T):
    def setup_context(ctx, inputs, output):
        ctx.power = inputs[1]

    def backward(ctx, g):
        return g * ctx.power, None

    function = custom(T, lambda x, power=2: x**power, backward, setup_context=setup_context)
    x = leaf(T, 1)
    (function.apply(x) + function.apply(power=5, x=x)).backward()
    assert x.grad.item() == 7


@pytest.mark.parametrize("materialize", [True, False])
def test_unused_and_non_differentiable_outputs(T, materialize):
    seen = []

    def forward(ctx, x):
        ctx.set_materialize_grads(materialize)
        ctx.mark_non_differentiable(constant := x + 1)
        return constant, x > 0, "text", x + 2, x + 3

    def backward(ctx, *gradients):
        seen.extend(g if g is None else g.item() for g in gradients)
        return gradients[-1]

    constant, mask, text, _, used = custom(T, forward, backward).apply(x := leaf(T, 1))
    assert not constant.requires_grad and not mask.requires_grad and text == "text"
    (used * constant + x.masked_fill(mask, 0)).backward()
    assert seen == ([0, 0, None, 0, 2] if materialize else [None] * 4 + [2])


def test_an_input_that_is_returned_gets_a_history_of_its_own(T):
    x, seen = leaf(T, 1), []
    y = custom(T, lambda ctx, x: x, lambda ctx, g: (-g, None, None)).apply(x)
    y.register_hook(seen.append)
    (y * 2 + x * 10).backward()
    assert y is not x and x.is_leaf and (seen[0].item(), x.grad.item()) == (2, 8)
    with pytest.raises(RuntimeError, match="view"):
        y.add_(1)


def test_an_output_that_is_returned_twice_is_one_tensor(T):
    function = custom(T, lambda ctx, x: (x * 2,) * 2, lambda ctx, g, h: g + 10 * h)
    first, second = function.apply(x := leaf(T, 1))
    (first + second).backward()
    assert first is second and x.grad.item() == 20


def test_mark_dirty(T):
    def forward(ctx, total, x):
        ctx.mark_dirty(total)
        return total.add_(x), x * 2

    function, x = custom(T, forward, lambda ctx, g, h: (g, g * 7 + h * 2)), leaf(T, 3)
    whole = T.zeros(2).double()
    total, _ = function.apply(plain := T.ones(1).double(), x)
    assert total is plain and total.grad_fn.name() == "CustomBackward"
    single = custom(T, lambda ctx, a, b: forward(ctx, a, b)[0], lambda ctx, g: (g, g * 100))
    single.apply(whole[1:], x)
    (total + whole.sum()).backward()
    assert (total.item(), x.grad.item()) == (4, 107)
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        function.apply(leaf(T, 1), x)


def test_backward_may_run_a_backward_pass(T):
    def forward(ctx, x):
        with T.enable_grad():
            ctx.inner = x.detach().requires_grad_()
            ctx.result = ctx.inner**3
        return ctx.result.detach()

    def backward(ctx, g):
        ctx.result.backward(g)
        return ctx.inner.grad

    (custom(T, forward, backward).apply(x := leaf(T, 2)) * 10).backward()
    assert x.grad.item() == 120


def test_faults_of_a_function_reach_the_caller(T):
    x = leaf(T, 1, 2)
    with pytest.raises(ZeroDivisionError):
        custom(T, lambda ctx, x: 1 // 0, None).apply(x)
    for error, message, backward in [
        (ZeroDivisionError, "zero", lambda ctx, g: 1 // 0),
        (RuntimeError, "incorrect number of gradients", lambda ctx, g: g),
        (RuntimeError, "gradient", lambda ctx, g: (g.repeat(2), None)),
        (RuntimeError, "not a", lambda ctx, g: (g, g)),
    ]:
        y = custom(T, lambda ctx, x, number: x * number, backward).apply(x, 2).sum()
        with pytest.raises(error, match=message):
            T.autograd.grad(y, x)
    assert T.is_grad_enabled()


def test_a_missing_gradient_stops_there_and_node_hooks_see_it(T):
    x, y, seen = leaf(T, 1), leaf(T, 1), []
    z = custom(T, lambda ctx, a, b: a + b, lambda ctx, g: (g, None)).apply(x, y * 2)
    z.grad_fn.register_hook(lambda inputs, outputs: seen.extend(inputs))
    z.backward()
    assert (x.grad.item(), y.grad, seen[1]) == (1, None, None)


def test_a_context_may_collect_garbage_as_it_dies():
    died = []

    class Collector:
        def __del__(self):
            died.append(gc.collect(0))

    def forward(ctx, x):
        ctx.collector = Collector()
        return x * 1

    custom(eager, forward, None).apply(leaf(eager, 1))
    assert len(died) == 1


def test_the_checks_catch_wrong_first_and_second_derivatives(T):
    def square(slope):
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        return custom(T, forward, lambda ctx, g: g * slope(*ctx.saved_tensors)).apply

    x = leaf(T, 1, 2)
    with pytest.raises(RuntimeError, match="Jacobian mismatch"):
        T.autograd.gradcheck(square(lambda x: 3 * x), x)
    half_detached = square(lambda x: x + x.detach())
    assert T.autograd.gradcheck(half_detached, x)
    assert not T.autograd.gradgradcheck(half_detached, x, raise_exception=False)
    assert not T.autograd.gradcheck(lambda x: x.detach() * 2, x, raise_exception=False)
    same(x, leaf(T, 1, 2))
