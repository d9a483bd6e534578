"""The faults that random programs have found, each at its smallest."""

import pytest
import torch

import tilegrad
from judges import Model, Twins, check_training


def decaying(parameters):
    return torch.optim.SGD(parameters, lr=0.1, weight_decay=0.5)


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_weight_that_a_loop_keeps_from_the_loss_does_not_decay(turns):
    """Each turn moves the carries along by one, and the last carry never reaches the loss."""

    def forward(m, x):
        def turn(a, b, c, aside):
            return b * m.near, c * m.far, c, aside * m.aside

        return tilegrad.for_loop(turns, turn, [x, x + 1, m.start * 1, x + 2])[0].sum()

    weights = dict.fromkeys(("near", "far", "start", "aside"), torch.tensor([0.5, 1.5]))
    check_training(Model(forward, **weights), torch.randn(2), make_optimizer=decaying)


def test_the_weights_of_a_way_that_is_not_taken_get_no_update():
    def forward(m, x):
        ways = lambda y: y * m.then + m.both, [x * m.before], lambda y: y * m.both, [x + m.other]
        return (tilegrad.cond(x[0] > 0, *ways)[0] * m.after).square().sum()

    weights = dict.fromkeys(("before", "then", "other", "both", "after"), torch.tensor([0.5, 1.5]))
    twins = Twins(Model(forward, **weights), lambda p: torch.optim.AdamW(p, lr=0.1))
    for sign in (1, -1, -1, 1):
        twins.check(torch.tensor([sign, 0.5]))


def either(condition, then, otherwise, *inputs):
    return tilegrad.cond(condition, then, list(inputs), otherwise, list(inputs))


def inner_way(m, y):
    return either(y[1] > 0, lambda z: z * m.a, lambda z: z + m.b, y)[0]


def way_in_way(m, x):
    return either(x[0] > 0, lambda y: inner_way(m, y), lambda y: y * m.c, x)[0]


def way_in_loop(m, x):
    return tilegrad.for_loop(2, lambda y: inner_way(m, y).flip(0), [x * m.c])[0]


def later_turn_drops_the_carry(m, x):
    def turn(y, signs):
        return either(signs[0] > 0, lambda z: z * m.a, lambda z: m.b * 1, y)[0], signs.flip(0)

    return tilegrad.for_loop(2, turn, [x * m.c, x])[0]


def way_in_loop_in_way(m, x):
    return either(x[0] > 0, lambda y: way_in_loop(m, y), lambda y: y * m.b, x)[0]


@pytest.mark.parametrize(
    "body", [way_in_way, way_in_loop, later_turn_drops_the_carry, way_in_loop_in_way]
)
def test_nor_do_those_of_an_inner_way(body):
    weights = dict.fromkeys("abc", torch.tensor([0.9, 1.1]))
    model = Model(lambda m, x: body(m, x).square().sum(), **weights)
    twins = Twins(model, lambda p: torch.optim.AdamW(p, lr=0.1))
    for signs in [(1, 1), (1, -1), (-1, -1), (-1, 1)] * 2:
        twins.check(3.0 * torch.tensor(signs))


def test_equal_bounds_of_a_clamp_get_no_gradient_from_below():
    model = Model(lambda m, x: x.clamp(m.bound, m.bound).sum(), bound=torch.zeros(3))
    check_training(model, torch.tensor([-1.0, 0.0, 1.0]))


@pytest.mark.parametrize("hooks_first", [True, False])
def test_a_recomputation_checkpoint_leaves_a_tensor_its_hooks_and_earlier_uses(hooks_first):
    def forward(m, x):
        y = x * m.w
        early = y.sin()
        actions = [lambda: y.register_hook(torch.tanh), lambda: tilegrad.recomputationCheckpoint(y)]
        for act in actions if hooks_first else actions[::-1]:
            act()
        (slope,) = torch.autograd.grad((early + y * y).sum(), y, create_graph=True)
        return slope, (slope + early).sum()

    check_training(Model(forward, w=torch.tensor([0.5, 1.5])), torch.randn(2))
