"""Short ways to run what a test records."""

import numpy as np

import tilegrad.xl as xl
from tilegrad.xl import addons


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def evaluate(*tensors, inputs=None):
    """The values that tensors of the current main graph have at this point of one run."""
    streams = [addons.host_store(t) for t in tensors]
    with xl.Session(xl.gir()) as session:
        outputs = session.run(inputs)
    return [outputs[stream] for stream in streams]


def fed(array):
    """A tensor whose value the compiler cannot fold away."""
    return xl.variable(array, np.asarray(array).dtype)


def spec(*shape, dtype=xl.float32):
    return xl.TensorSpec(shape, dtype)


def assert_all_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        theirs = np.asarray(theirs.detach() if hasattr(theirs, "detach") else theirs)
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


class Dense(addons.Module):
    def __init__(self, features=2, **options):
        super().__init__(**options)
        self.features = features

    def build(self, x):
        self.w = self.add_variable_input("w", lambda: normal(x.shape[-1], self.features))
        self.b = self.add_variable_input("b", lambda: normal(self.features))
        return x @ self.w + self.b


class DoublingDense(Dense):
    """Its gradients are twice the true ones, so a test can tell which were used."""

    def build(self, x):
        y = super().build(x)
        self.aux["x"], self.aux["w"] = x, self.w
        return y

    def build_grad(self, dy):
        dy = dy * 2
        dx = dy @ self.aux["w"].T
        self.var_grad["b"] = xl.ops.sum(dy, 0)
        self.var_grad["w"] = self.aux["x"].T @ dy
        return dx


def module_gradients(factories, forward, gradient, x, dy):
    """Calls a module's graph and then its gradient graph, and evaluates the latter's outputs."""
    call = forward.bind(factories.init()).call_with_info(fed(x))
    return evaluate(*gradient.call(fed(dy), args=gradient.grad_graph_info.inputs_dict(call)))
