"""Views, writes, and what autograd makes of them."""

import numpy as np
import pytest

from runtime.eager.eager_judge import check_everything

MODIFIED = "modified by an inplace operation"
VIEWS = {
    "row": lambda x: x[1],
    "element": lambda x: x[1, 2],
    "stepped": lambda x: x[:, ::2],
    "transposed": lambda x: x.T[1:],
    "flat": lambda x: x.view(-1)[2:5],
    "diagonal": lambda x: x.diagonal(1),
    "windows": lambda x: x.t().unfold(0, 1, 2),
    "strided": lambda x: x[1].as_strided((2,), (2,)),
    "expanded": lambda x: x[None].expand(2, 2, 3)[1, 0],
    "narrowed": lambda x: x.narrow(1, 1, 2).unsqueeze(0).permute(2, 0, 1),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_shares_storage_both_ways(T, name, dtype):
    base = T.arange(6).view(2, 3).to(getattr(T, dtype))
    view = VIEWS[name](base)
    places = view.flatten().long().tolist()
    base.add_(10)
    assert view.flatten().tolist() == [place + 10 for place in places]
    view.zero_()
    assert base.flatten().tolist() == [0 if i in places else i + 10 for i in range(6)]


@pytest.mark.parametrize("name", VIEWS)
def test_gradients_follow_writes_through_views(name):
    def function(T, x, w):
        base = x * 1
        earlier, view = base[0], VIEWS[name](base)
        view.mul_(w).add_(w * w)
        base += x.sin()
        return base, earlier, view

    check_everything(function, [np.arange(6.0).reshape(2, 3), np.array(1.5)])


def test_a_plain_tensor_and_its_views_join_the_graph_by_a_write():
    def function(T, x, y):
        table = T.zeros(3, 2, dtype=x.dtype)
        column = table[:, 1]
        table[0] = x[None]
        table[2] += 2 * y
        table.t()[0, 1:] = table[0].clone() * y
        return table, column

    check_everything(function, [np.array([1.0, 2]), np.array([3.0, 4])])


def test_copies_share_nothing(T):
    x = T.ones(2, 3)
    for copy in (
        x.clone(),
        x.t().reshape(-1),
        x.t().contiguous(),
        x[[0]],
        x.floor(),
        x.repeat(1, 1),
    ):
        copy.zero_()
    assert x.sum() == 6 and x.contiguous() is x and x.float() is x
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        x.t().view(-1)


def test_only_a_value_that_is_read_must_be_unchanged(T):
    x = T.ones(2, requires_grad=True)
    hidden = x * 3
    added, scaled, squared = hidden + x, hidden * T.ones(2), hidden * x
    version = hidden._version
    hidden[0] = 7
    assert hidden._version > version
    for fine in (added, scaled, hidden.exp_()):
        fine.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=MODIFIED):
        squared.sum().backward()


def test_saved_results_and_aliases_are_watched_but_data_is_not(T):
    x = T.ones(2, requires_grad=True)
    for write in (lambda y: y.add_(1), lambda y: y[1:].zero_(), lambda y: y.detach().mul_(2)):
        write(y := x.exp())
        with pytest.raises(RuntimeError, match=MODIFIED):
            y.sum().backward()
    y = x.exp()
    y.data.fill_(5)
    y.sum().backward()
    assert x.grad.tolist() == [5, 5]


def test_a_weight_that_was_updated_spoils_the_old_graph(T):
    layer = T.nn.Linear(2, 1)
    loss = layer(T.ones(2, requires_grad=True)).sum()
    loss.backward(retain_graph=True)
    T.optim.SGD(layer.parameters()).step()
    with pytest.raises(RuntimeError, match=MODIFIED):
        loss.backward()


def test_leaves_are_written_under_no_grad_only(T):
    x = T.ones(2, requires_grad=True)
    view = x[:1]
    for write in (x.zero_, view.zero_, lambda: x.__setitem__(0, 1), lambda: x.unsqueeze_(0)):
        with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
            write()
    with T.no_grad():
        x *= 3
        unseen = (x * 1)[0]
    (view * view).backward()
    assert x.is_leaf and x.grad.tolist() == [6, 0]
    with pytest.raises(RuntimeError, match="no_grad"):
        unseen.add_(x[0])


def test_writes_that_cannot_work_change_nothing(T):
    x = T.ones(2, dtype=T.long)
    for message, write in [
        ("can't be cast", lambda: x.add_(0.5)),
        ("broadcast shape", lambda: x.add_(T.ones(2, 2).long())),
        ("single memory location", lambda: x.expand(2, 2).add_(1)),
    ]:
        with pytest.raises(RuntimeError, match=message):
            write()
    assert x.tolist() == [1, 1]


def test_augmented_assignment_writes_in_place(T):
    x = original = T.tensor([7.0])
    x += 1
    x -= 2
    x *= 3
    x /= 2
    x **= 2
    x //= 2
    x %= 7
    bits = same_bits = T.tensor([12])
    bits |= 1
    bits &= 7
    bits ^= 6
    assert (original.item(), same_bits.item()) == (5, 3)


def test_out_receives_the_result(T):
    x, out, where = T.tensor([[1.0, 4]]), T.empty(0), T.empty(0).long()
    assert T.add(x, 1, out=out) is out and out.tolist() == [[2, 5]]
    values, _ = T.max(x, 1, out=(T.empty(0), where))
    assert (values.tolist(), where.tolist()) == ([4], [1])
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        T.exp(x.requires_grad_(), out=out)


def test_data_can_be_replaced(T):
    x = T.ones(2, requires_grad=True)
    x.data = T.full((3,), 2.0)
    (x * x).sum().backward()
    assert x.grad.tolist() == [4, 4, 4]
