"""The gradients of modules: hand-written, automatic and accumulated."""

import warnings

import numpy as np
import pytest

import tilegrad.xl as xl
from runtime.xl.programs import (
    Dense,
    DoublingDense,
    assert_all_close,
    evaluate,
    fed,
    module_gradients,
    normal,
    spec,
)
from tilegrad.xl import addons, ops
from tilegrad.xl.addons import GraphWithNamedArgs, Module

X, DY = normal(4, 3), normal(4, 2, seed=1)
TRUE = [DY @ normal(3, 2).T, X.T @ DY, DY.sum(0)]


def assert_gradients(module, differentiate, factor):
    factories, graph = module.create_graph(spec(4, 3))
    actual = module_gradients(factories, graph, differentiate(graph), X, DY)
    assert_all_close(actual, [g * factor for g in TRUE])


def with_build_grad(build_grad):
    module = type("Custom", (DoublingDense,), {"build_grad": build_grad})()
    return module.create_graph(spec(4, 3))[1]


class Outlining(Module):
    def __init__(self, child, **options):
        super().__init__()
        self.child, self.options = child, options

    def build(self, x):
        (y,) = self.call_module(self.child, **self.options)(x)
        return y


class Inlining(Outlining):
    def build(self, x):
        return self.child(x)


@pytest.mark.parametrize(
    ("differentiate", "factor"),
    [
        (lambda graph: graph.autodiff(), 2),
        (lambda graph: graph.autodiff(method="build_grad"), 2),
        (lambda graph: graph.autodiff(method="autodiff"), 1),
        (addons.autodiff, 1),
        (addons.transforms.autodiff, 1),
    ],
)
def test_each_entry_point_takes_its_gradient(ir, differentiate, factor):
    assert_gradients(DoublingDense(), differentiate, factor)


@pytest.mark.parametrize(
    ("module", "factor"),
    [
        (Dense(), 1),
        (Outlining(Dense()), 1),
        (Outlining(Dense(), autodiff="autodiff"), 1),
        (Outlining(DoublingDense()), 2),
        (Outlining(DoublingDense(), autodiff="build_grad"), 2),
        (Outlining(DoublingDense(), autodiff="autodiff"), 1),
        (Outlining(Outlining(DoublingDense())), 2),
        (Inlining(Outlining(DoublingDense())), 2),
        (Inlining(DoublingDense(grad_inlining_error="none")), 1),
    ],
)
def test_a_childs_gradient_reaches_its_parent(ir, module, factor):
    assert_gradients(module, GraphWithNamedArgs.autodiff, factor)


def test_hand_written_and_automatic_gradients_round_alike(ir):
    class Transposed(DoublingDense):
        def build_grad(self, dy):
            self.var_grad["w"], self.var_grad["b"] = (dy.T @ self.aux["x"]).T, ops.sum(dy, 0)
            return dy @ self.aux["w"].T

    results = []
    for method in ("build_grad", "autodiff"):
        factories, graph = Transposed(37).create_graph(spec(300, 61))
        gradient = graph.autodiff(method=method)
        results.append(
            module_gradients(factories, graph, gradient, normal(300, 61), normal(300, 37))
        )
    assert_all_close(*results, tolerance=0)


def test_a_callee_with_build_grad_needs_a_pair_and_the_argument_wins(ir):
    _, unpaired = Outlining(Outlining(DoublingDense(), autodiff="none")).create_graph(spec(4, 3))
    with pytest.raises(Exception, match="marked as unsafe to autodiff"):
        unpaired.autodiff()

    def with_automatic_pair(graph):
        [callee] = graph.called_graphs_grad_info
        pairs = {callee: xl.transforms.autodiff(callee)}
        return addons.autodiff(graph, called_graphs_grad_info=pairs)

    assert_gradients(Outlining(DoublingDense()), with_automatic_pair, 1)


def test_call_module_chooses_gradients_by_functions_of_the_childs_graph(ir):
    choices = {"grads_provided": lambda g: g.outputs, "grads_required": lambda g: g.inputs[:1]}
    _, graph = Outlining(DoublingDense(), **choices).create_graph(spec(4, 3))
    [info] = graph.called_graphs_grad_info.values()
    assert [t.name for t in info.outputs] == ["x"]


def test_aux_orders_inputs_by_first_read_and_outputs_by_storing(ir):
    class Chatty(DoublingDense):
        def build(self, x):
            self.aux["unread"], self.aux["note"] = -x, (note := object())
            self.note, y = note, super().build(x)
            assert "x" in self.aux and "y" not in self.aux
            return y

        def build_grad(self, dy):
            assert self.aux["note"] is self.note and self.aux["w"] is self.aux["w"]
            dx = super().build_grad(dy)
            assert "w" in self.var_grad and self.var_grad["b"].shape == (2,)
            return dx

    _, graph = Chatty().create_graph(spec(4, 3))
    gradient = graph.autodiff()
    assert [t.name for t in graph.graph.outputs] == ["add_out", "negate_out", "x", "w"]
    assert [t.name for t in gradient.graph.inputs] == ["dy", "w", "x"]
    kinds = [c.connection_type.name for c in gradient.grad_graph_info.expected_inputs]
    assert kinds == ["FwdGrad", "Fwd", "Fwd"]


def test_each_forward_graph_keeps_its_own_aux(ir):
    module = DoublingDense()
    factories, graph = module.create_graph(spec(4, 3))
    module.create_graph(spec(7, 5))
    actual = module_gradients(factories, graph, graph.autodiff(), X, DY)
    assert_all_close(actual, [2 * g for g in TRUE])


def test_outputs_are_labelled_as_they_come_when_a_variable_is_listed_first(ir):
    factories, graph = DoublingDense().create_graph(spec(4, 3))
    gradient = graph.autodiff(grads_required=[graph.args.b, graph.graph.inputs[0]])
    assert [c.fwd_tensor.name for c in gradient.grad_graph_info.expected_outputs] == ["x", "b"]
    actual = module_gradients(factories, graph, gradient, X, DY)
    assert_all_close(actual, [2 * TRUE[0], 2 * TRUE[2]])


def test_var_grad_names_an_inlined_childs_variables_with_dots(ir):
    class Parent(Inlining):
        def build_grad(self, dy):
            self.var_grad["child.b"] = ops.sum(dy, 0) * 5

    factories, graph = Parent(Dense()).create_graph(spec(4, 3))
    gradient = graph.autodiff(grads_required=[graph.args.child.b])
    assert_all_close(module_gradients(factories, graph, gradient, X, DY), [5 * TRUE[2]])


def test_autodiff_is_allowed_once_unless_forced_and_failures_do_not_count(ir):
    def differentiate(graph):
        with pytest.raises(ValueError, match="should be one of"):
            graph.autodiff(method="magic")
        with pytest.raises(Exception, match="Too many outputs in the grad graph"):
            graph.autodiff(grads_required=[graph.args.w])
        assert len(graph.graph.outputs) == 1
        graph.autodiff()
        with pytest.raises(Exception, match="Autodiff has already been applied"):
            graph.autodiff()
        gradient = graph.autodiff(force=True)
        assert len(graph.graph.outputs) == 3
        return gradient

    assert_gradients(DoublingDense(), differentiate, 2)


def test_misuses_of_a_module(ir):
    with pytest.raises(ValueError, match="cannot use graph caching if you have implemented"):
        DoublingDense(cache=True)
    with pytest.raises(ValueError, match="grad_inlining_error should be one of"):
        Dense(grad_inlining_error="ignore")
    with pytest.raises(Exception, match="`build_grad` has been implemented"):
        Inlining(DoublingDense()).create_graph(spec(4, 3))
    with pytest.warns(UserWarning, match="`build_grad` has been implemented"):
        Inlining(DoublingDense(grad_inlining_error="warning")).create_graph(spec(4, 3))
    with warnings.catch_warnings(action="error"):
        Inlining(DoublingDense(grad_inlining_error="none")).create_graph(spec(4, 3))
    _, plain = Dense().create_graph(spec(4, 3))
    for graph in (plain, GraphWithNamedArgs(plain.graph)):
        with pytest.raises(Exception, match="`from_module` is specified"):
            graph.autodiff(method="build_grad")
    with pytest.raises(AttributeError, match="Not a gradient graph"):
        _ = plain.grad_graph_info


def test_aux_and_var_grad_are_closed_outside_build_grad(ir):
    module = DoublingDense()
    module.create_graph(spec(4, 3))[1].autodiff()
    with pytest.raises(Exception, match="get items within the `build_graph`"):
        module.aux["x"]
    with pytest.raises(Exception, match=" within the `build_graph` method"):
        module.var_grad["w"]
    with pytest.raises(Exception, match=" within the `build_graph` method"):
        module.var_grad["unknown"] = None


def setting(name, value):
    return lambda self, dy: self.var_grad.__setitem__(name, value(dy))


def returning(value):
    return lambda self, dy: value(DoublingDense.build_grad(self, dy), dy)


@pytest.mark.parametrize(
    ("build_grad", "error", "phrase"),
    [
        (setting("unknown", lambda dy: 1.0), TypeError, "Not a tensor"),
        (setting("unknown", lambda dy: dy), KeyError, "Not a variable"),
        (setting("w", lambda dy: dy), ValueError, "meta-shape of Tensor does not match variable."),
        (lambda self, *dy: None, TypeError, "fixed number of positional parameters as inputs."),
        (lambda self, dy, **rest: None, TypeError, "fixed number of positional"),
        (lambda self, *, dy: None, TypeError, "fixed number of positional"),
        (lambda self, dy, dz: None, ValueError, "do not match the signature"),
        (lambda self, dy: (dy, dy), Exception, "Not all variable gradients have been specified"),
        (returning(lambda dx, dy: (dy, dx)), Exception, "Too many outputs in the grad graph"),
        (returning(lambda dx, dy: None), Exception, "Not all forward graph inputs have been"),
        (returning(lambda dx, dy: dy), ValueError, "meta-shape of output Tensor at position 0"),
        (lambda self, dy: dy @ self.w.T, ValueError, "is not in the current Graph"),
        (lambda self, dy: self.aux["y"], KeyError, "stored no 'y'"),
    ],
)
def test_a_faulty_build_grad_is_named(ir, build_grad, error, phrase):
    with pytest.raises(error, match=phrase):
        with_build_grad(build_grad).autodiff()


def test_the_signature_is_checked_before_the_choices_and_those_before_the_count(ir):
    stranger = [xl.constant(0.0)]
    with pytest.raises(TypeError, match="fixed number"):
        with_build_grad(lambda self, *dy: None).autodiff(stranger, stranger)
    with pytest.raises(ValueError, match="`grads_provided` is not a output"):
        with_build_grad(lambda self: None).autodiff(stranger, stranger)
    with pytest.raises(ValueError, match="`grads_required` is not a input"):
        with_build_grad(lambda self: None).autodiff(None, stranger)


def test_accumulation_keeps_a_running_mean_until_the_counter_is_zeroed(ir):
    factories, graph = Dense().create_graph(spec(4, 3))
    more, gradient = addons.autodiff_with_accumulation(
        graph, graph.args.tensors, grads_required=graph.graph.inputs[:1]
    )
    state, info = more.init(), gradient.grad_graph_info
    assert set(state.to_dict()) == {"accum.w", "accum.b", "mean_accum_counter"}
    assert (state.mean_accum_counter.spec, info.outputs) == (spec(), graph.graph.inputs[:1])
    site = graph.bind(factories.init()).call_with_info(fed(X))

    def accumulate(*scales):
        for scale in scales:
            (dx,) = gradient.bind(state).call(fed(DY * scale), args=info.inputs_dict(site))
        return dx, state.accum.w * 1, state.accum.b * 1, state.mean_accum_counter * 1

    first = accumulate(1, 2, 6)
    ops.var_updates.accumulator_zero_(state.mean_accum_counter)
    expected = [6 * TRUE[0], 3 * TRUE[1], 3 * TRUE[2], 3, *TRUE, 1]
    assert_all_close(evaluate(*first, *accumulate(1)), expected)


def test_accumulation_returns_no_gradient_by_default(ir):
    _, graph = Dense().create_graph(spec(4, 3))
    factories, gradient = addons.autodiff_with_accumulation(graph, [graph.args.b])
    assert gradient.graph.outputs == gradient.grad_graph_info.expected_outputs == ()
    assert_all_close(evaluate(factories.init().accum.b), [np.zeros(2)])
