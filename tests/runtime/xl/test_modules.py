"""Modules, their variables, and trees of names."""

import itertools

import numpy as np
import pytest

import tilegrad.xl as xl
from runtime.xl.programs import Dense, assert_all_close, evaluate, fed, normal, spec
from tilegrad.xl import addons, ops
from tilegrad.xl.addons import Module, NamedTensors


def module_of(build, **attributes):
    module = type("Outer", (Module,), {"build": build})()
    vars(module).update(attributes)
    return module


def dense(x, features=2):
    return x @ normal(x.shape[-1], features) + normal(features)


def run(module, *arrays):
    factories, graph = module.create_graph(*map(fed, arrays))
    return evaluate(*graph.bind(factories.init()).call(*map(fed, arrays)))


def test_inputs_are_arguments_then_variables_and_a_module_can_be_reused(ir):
    module = Dense()
    for width in (3, 5):
        factories, graph = module.create_graph(spec(4, width))
        assert [t.name for t in graph.graph.inputs] == ["x", "w", "b"]
        assert graph.args.w is module.w and factories.w.shape == (width, 2)
    assert_all_close(run(module, normal(4, 3)), [dense(normal(4, 3))])
    assert "add_out: float32[4, 2] = add(matmul_out, b)" in graph.print_schedule()


def test_init_makes_fresh_variables_in_alphabetical_order(ir):
    numbers = itertools.count()

    def build(self):
        self.add_variable_input("z", lambda: next(numbers), xl.float32)  # checks 0, then takes 1
        self.add_variable_input("a", numbers)  # takes 2

    factories, _ = module_of(build).create_graph()
    first, second = factories.init(), factories.init("second")
    assert [t.name for t in (*first.tensors, *second.tensors)] == ["a", "z", "second.a", "second.z"]
    assert (first.z.dtype, first.a.dtype) == (xl.float32, xl.int32)
    assert evaluate(first.z, first.a, second.a, second.z) == [1, 2, 3, 4]


def test_samples_that_misfit(ir):
    def factories_of(samples):
        module = module_of(lambda self: self.add_variable_input("w", samples))
        return module.create_graph()[0]

    with pytest.raises(TypeError, match="lambda: array"):
        factories_of(np.zeros((2, 2)))
    factories = factories_of([np.zeros(2), np.zeros(3)])
    factories.init()
    with pytest.raises(ValueError, match=r"has the shape \(3,\)"):
        factories.init()
    with pytest.raises(ValueError, match="run out of samples"):
        factories.init()


def test_a_variable_by_reference_is_updated(ir):
    def build(self):
        ops.add_(self.add_variable_input("kept", lambda: 0.0), 1)
        ops.add_(self.add_variable_input("count", lambda: 0.0, by_ref=True), 1)

    factories, graph = module_of(build).create_graph()
    graph.bind(state := factories.init()).call()
    assert evaluate(state.kept, state.count) == [0, 1]


def test_a_module_without_variables_serves_as_a_graphs_function(ir):
    def build(self, total: xl.TensorByRef):
        total += 1

    t = xl.variable(1.0)
    ops.call(ir.create_graph(module_of(build), t), t)
    assert evaluate(t) == [2]


def test_an_inlined_child_is_named_by_the_attributes_that_hold_it(ir):
    inner = module_of(lambda self, x: self.child(x), child=Dense(3))

    def build(self, x):
        return Dense(2)(self.layers[0](self.block(x)))

    module = module_of(build, block=inner, layers=[Dense(4)])
    factories, graph = module.create_graph(spec(5, 3))
    names = [f"{path}.{leaf}" for path in ("block.child", "layers.0", "Dense") for leaf in "wb"]
    assert list(factories.to_dict()) == list(graph.args.to_dict()) == names
    assert graph.args.block.child.w.name == "block/child/w"
    assert graph.graph.outputs[0].name == "Dense/add_out"
    assert_all_close(run(module, normal(5, 3)), [dense(dense(dense(normal(5, 3), 3), 4))])


def test_variables_need_a_module_graph_and_names_of_their_own(ir):
    module = module_of(lambda self, x: self.child(self.child(x)), child=Dense())
    with pytest.raises(ValueError, match=r"'child\.w' already exists"):
        module.create_graph(spec(2, 2))
    with pytest.raises(Exception, match="no module's graph"):
        Dense()(fed(normal(2, 2)))
    with pytest.raises(ValueError, match="do not match the signature"):
        Dense().create_graph()


def test_one_graph_serves_several_sets_of_weights(ir):
    scales = iter(np.float32([2, 3, 5]))
    scaling = module_of(lambda self, x: x * self.add_variable_input("s", scales))

    def build(self, x):
        factories, graph = scaling.create_graph(x)
        for i in range(3):
            (x,) = graph.bind(self.add_variable_inputs(i, factories)).call(x)
        return x

    factories, graph = module_of(build).create_graph(spec())
    assert list(graph.args.to_dict()) == ["0.s", "1.s", "2.s"]
    assert evaluate(*graph.bind(factories.init()).call(1.0)) == [30]


def test_call_module_outlines_a_child_and_adopts_its_variables(ir):
    difference = module_of(lambda self, a, scale, b: (a - b) * scale)

    def build(self, x):
        (y,) = self.call_module(Dense())(x)
        (z,) = self.call_module(Dense(), name="second")(y)
        return self.call_module(difference)(b=y, scale=3, a=z)

    factories, graph = module_of(build).create_graph(spec(4, 3))
    assert list(factories.to_dict()) == ["Dense.w", "Dense.b", "second.w", "second.b"]
    assert graph.print_schedule().count("call[") == 3 and graph.called_graphs_grad_info == {}
    y = dense(normal(4, 3))
    assert_all_close(run(module_of(build), normal(4, 3)), [(dense(y) - y) * 3])


def test_bind_ignores_unmatched_names_and_args_override_it(ir):
    factories, graph = Dense().create_graph(spec(4, 3))
    weights, x = factories.init(), normal(4, 3)
    weights.insert("stranger", xl.variable(1.0))
    site = graph.bind(weights).call_with_info(fed(x), args={graph.args.b: fed(np.float32([0, 0]))})
    unbound = graph.call(fed(x), args=graph.args.to_mapping(weights))
    assert_all_close(evaluate(*site.outputs, *unbound), [x @ normal(3, 2), dense(x)])


@pytest.mark.parametrize("cache", [True, addons.GraphCache()])
def test_a_cache_reuses_a_graph_when_the_arguments_repeat(ir, cache):
    class Scale(Dense):
        def build(self, x, factor=1):
            return super().build(x) * factor

    module = Scale(cache=cache)
    first = module.create_graph(spec(2, 2))[1]
    factories, again = module.create_graph(fed(normal(2, 2)), factor=1)
    assert again.graph is first.graph and list(factories.to_dict()) == ["w", "b"]
    others = [
        module.create_graph(spec(3, 2)),
        module.create_graph(spec(2, 2), 2),
        module.create_graph(spec(2, 2), np.ones(2)),
        Scale(3, cache=cache).create_graph(spec(2, 2)),
    ]
    with xl.Ir().main_graph:
        others.append(module.create_graph(spec(2, 2)))
    assert len({first.graph, *(graph.graph for _, graph in others)}) == 6


def test_a_tree_is_reached_by_dotted_names(ir):
    p, q, r = (xl.constant(0, name=name) for name in "pqr")
    tree = NamedTensors.from_dict({"z": p, "a.c": r, "a.b": q})
    assert tree.a.b is tree["a.b"] is tree["a"]["b"] is q
    assert "a.c" in tree and "a" in tree and "a.d" not in tree and "z.z" not in tree
    assert list(tree.named_tensors.items()) == [("z", p), ("a.c", r), ("a.b", q)]
    assert tree.unpack() == (["a.b", "a.c", "z"], [q, r, p]) and tree.tensors == (p, q, r)
    assert NamedTensors.pack(*tree.unpack()).to_dict() == tree.to_dict()
    assert tree.to_mapping(NamedTensors(a=NamedTensors(b=p), y=q)) == {q: p}
    with pytest.raises(AttributeError):
        _ = tree.y
    with pytest.raises(KeyError):
        tree["a.y"]


def test_a_tree_grows_but_overwrites_only_when_told(ir):
    p, q = xl.constant(0), xl.constant(1)
    tree = NamedTensors(a=NamedTensors(b=p))
    tree.update(NamedTensors.from_dict({"a.c": q}))
    with pytest.raises(ValueError, match="already exists"):
        tree.insert("a.b", q)
    tree.insert("a.b", q, overwrite=True)
    assert tree.to_dict() == {"a.b": q, "a.c": q}
