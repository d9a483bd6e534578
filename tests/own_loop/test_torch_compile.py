"""`torch.compile(model, backend="tilegrad")` inside programs that it does not control."""

import random

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilegrad
from own_loop.with_and_without import batches, gradients, network
from scripts.both_ways import counts, net
from tilegrad.own_loop import dynamo


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    made, start = [], dynamo.CompiledGraph.__init__
    monkeypatch.setattr(
        dynamo.CompiledGraph, "__init__", lambda x, g: made.append(x) or start(x, g)
    )
    torch.compiler.reset()
    return made


def compiled(model, **settings):
    return torch.compile(model, backend="tilegrad", **settings)


def as_eager(compiles=None, **tolerance):
    """Makes a test of `script(compile)`."""

    def make(script):
        def test(graphs, tmp_path, monkeypatch):
            found = []
            monkeypatch.chdir(tmp_path)
            for wrap in (lambda model, **_: model, compiled):
                torch.manual_seed(0), random.seed(0)
                found.append(script(wrap))
            assert_close(found[1], found[0], **tolerance or {"rtol": 1e-4, "atol": 1e-5})
            traces = sum(counts(graph.jitted)[1] for graph in graphs)
            assert 0 < traces <= (compiles or traces)

        return test

    return make


@as_eager(compiles=3)
def test_training_on_batches_of_any_size_and_validating(compile):
    model = network(nn.BatchNorm1d(8))
    fast, optimizer = compile(model), torch.optim.SGD(model.parameters(), 0.1)
    for rows in (8, 5, 9, 3):
        ((x, y),) = batches(1, rows)
        optimizer.zero_grad(), F.cross_entropy(fast(x), y).backward(), optimizer.step()
    with torch.no_grad():
        return model.state_dict(), fast.eval()(x)


@as_eager(compiles=1)
def test_hooks_on_weights_stay_autograds(compile):
    def update(weight):
        weight.data -= 0.1 * weight.grad

    fast = compile(model := network())
    for weight in model.parameters():
        weight.register_hook(torch.tanh), weight.register_post_accumulate_grad_hook(update)
    for x, y in batches(2):
        F.cross_entropy(fast(x), y).backward()
    return model.state_dict()


def test_the_coarse_operators_stay_whole(graphs):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    compiled(layer)(torch.randn(2, 8, 16)).sum().backward()
    assert "Attention" in str(graphs[0].jitted.traces[0].program.loaded.executable.profile())


@as_eager(compiles=1)
def test_two_forward_passes_before_two_backward_passes(compile):
    fast, (a, b) = compile(model := network()), torch.randn(2, 8, 4)
    (loss := (fast(a) * fast(b)).sum()).backward(retain_graph=True)
    loss.backward()
    return gradients(model)


@as_eager()
def test_an_unused_result_gives_no_gradient(compile):
    def forward(self, x):
        return self.fc(x).sum(), self.other(x), (self.fc(x) * 0).log()

    model = net(forward, other=nn.Linear(4, 2))
    fast, found = compile(model), []
    for used in range(2):
        model.zero_grad(), fast(torch.randn(8, 4))[used].sum().backward()
        found.append(gradients(model))
    return found


@as_eager()
def test_graph_breaks_keep_views_strides_and_writes(compile):
    def forward(self, x, seen):
        h = self.fc(x).transpose(0, 1)
        top, rest, wide, flipped = h[:2], h[2:], x[:, None], (h * 2).t()
        torch._dynamo.graph_break()
        top.relu_(), seen.add_(rest.sum())
        torch._dynamo.graph_break()
        kept = h[h > 0] if h.sum().item() > 0 else h.flatten()
        return h.t().view(-1).sum() + kept.sum() + flipped.view(-1)[3], wide, h.detach()

    fast, found = compile(model := net(forward)), []
    for rows in (8, 5, 6):
        x, seen = torch.randn(rows, 4, requires_grad=True), torch.zeros(())
        loss, wide, h = fast(x, seen)
        (loss + seen + wide.sum()).backward()
        found.append((loss, seen, x.grad, h, h.stride(), wide.data_ptr() == x.data_ptr()))
    return found, gradients(model)


@as_eager()
def test_a_momentum_encoder_and_a_queue_are_assigned_to_data(compile):
    def forward(self, x):
        for weight, slow in zip(self.fc.parameters(), self.slow.parameters(), strict=True):
            slow.data = slow.data * 0.9 + weight.data * 0.1
        keys = self.slow(x)
        self.queue.data = torch.cat([self.queue, keys])
        return (self.fc(x) @ self.queue.t()).logsumexp(1).mean()

    model = net(forward, fc=nn.Linear(4, 3), slow=nn.Linear(4, 3).requires_grad_(False))
    model.register_buffer("queue", torch.randn(2, 3))
    fast, optimizer = compile(model), torch.optim.SGD(model.fc.parameters(), 0.1)
    earlier = []
    for x, _ in batches():
        earlier.append(model.slow.weight.data)
        optimizer.zero_grad(), fast(x).backward(), optimizer.step()
    return model.state_dict(), gradients(model), earlier


@as_eager()
def test_assigned_data_keeps_its_storage_and_the_weight_its_gradient(compile):
    def forward(self, x, bias):
        whole, kept = self.fc.weight.detach(), self.fc.bias.detach()
        whole.mul_(2)
        self.fc.weight.data = whole.t().contiguous().t().sign()
        self.fc.bias.data = bias * 2
        self.fc.bias.data = bias
        self.fc.bias.data.add_(1)
        turned, y = self.fc.weight.t(), self.fc(x) + bias
        torch._dynamo.graph_break()
        return (y * (x @ turned)).sum(), whole, kept

    model, bias = net(forward, fc=nn.Linear(4, 3)), torch.randn(3)
    loss, whole, kept = compile(model)(torch.randn(8, 4), bias)
    loss.backward(), bias.add_(1)
    return loss, whole, kept, bias, model.state_dict(), gradients(model), model.fc.weight.stride()


@as_eager()
def test_what_a_graph_has_copied_may_change_before_the_backward_pass(compile):
    def forward(self, x, *banks):
        y, (a, b, c) = self.fc(x), banks
        return (y @ a.clone() + y @ b.t().contiguous() + y @ c.float()).square().mean()

    fast = compile(model := net(forward, fc=nn.Linear(4, 3)))
    for unseen in (False, True):
        banks = torch.randn(3, 5), torch.randn(5, 3), torch.randn(3, 5).double()
        loss = fast(torch.randn(8, 4), *banks)
        for bank in banks:
            (bank.data if unseen else bank).zero_()
        loss.backward()
    return gradients(model)


@as_eager()
def test_the_backward_pass_reads_the_storage_that_the_forward_pass_did(compile):
    def forward(self, x, bank):
        loss = (self.fc(x) @ bank.t()).square().mean()
        bank.data = bank + 1
        return loss

    model, x = net(forward, fc=nn.Linear(4, 3)), torch.randn(8, 4, requires_grad=True)
    loss = compile(model)(x, bank := torch.randn(5, 3))
    model.fc.weight.data = torch.zeros(3, 4)
    loss.backward()
    return x.grad, bank, gradients(model)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, g):
        return -g * context.saved_tensors[0]


@as_eager()
def test_functions_checkpoints_and_branches(compile):
    def forward(self, x, times, scale):
        h = checkpoint(lambda x: self.fc(x).tanh(), Reversed.apply(x), use_reentrant=False)
        return torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,))[:times].sum() * scale

    fast, x = compile(model := net(forward), fullgraph=True), torch.randn(8, 4, requires_grad=True)
    for times, scale in (2, 0.5), (3, 0.25), (5, 2.0):
        fast(x * (-1) ** times, times, scale).backward()
    return x.grad, gradients(model)


@as_eager(rtol=2e-2, atol=2e-2)
def test_autocast(compile):
    with torch.autocast("cpu", torch.bfloat16):
        y = compile(model := network())(torch.randn(8, 4))
    y.float().square().mean().backward()
    return y, gradients(model)


def test_dropout_has_one_mask_for_both_passes_and_for_a_checkpoint_around_it():
    drop, x = compiled(lambda x: F.dropout(x * x, 0.5)), torch.ones(256, requires_grad=True)
    first, second = checkpoint(drop, x, use_reentrant=True), drop(x)
    (first + second).sum().backward()
    assert not first.equal(second) and x.grad.equal(2 * (first + second))


def test_faults_are_errors_that_name_the_line():
    model, x = network(), torch.randn(8, 4, requires_grad=True)
    with pytest.raises(tilegrad.Error, match=r"test_torch_compile.py:\d+: .*cross_entropy"):
        compiled(lambda x: F.cross_entropy(model(x), torch.full((8,), 3)))(x)
    with pytest.raises(tilegrad.Error, match=r"create_graph.*tilegrad\.jit"):
        torch.autograd.grad(compiled(model)(x).sum(), x, create_graph=True)
    y = compiled(model)(x)
    model[0].weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@as_eager()
def test_distributed_data_parallel(compile):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        layers = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 3))
        model = net(lambda self, x: self.fc(x), fc=layers)
        fast = compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
        for x, y in batches(1) + batches(2, 5):
            F.cross_entropy(fast(x), y).backward()
        return gradients(model)
    finally:
        torch.distributed.destroy_process_group()


@as_eager(rtol=1e-3, atol=1e-4)
def test_the_trainer_pads_clips_accumulates_evaluates_and_resumes(compile):
    def collate(rows):
        ids = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], True)
        labels = torch.tensor([row["labels"] for row in rows])
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}

    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "vocab_size": 50}
    rates = {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0}
    config = transformers.DistilBertConfig(**sizes, **rates)
    lengths = random.choices(range(5, 40), k=24)
    rows = [{"input_ids": torch.randint(1, 50, (n,)), "labels": n % 2} for n in lengths]
    line = {"torch_compile_backend": "tilegrad"} if compile is compiled else {}
    settings = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0.1, "save_steps": 2}
    batch = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    found = []
    for resumed in None, "run/checkpoint-2":
        model = transformers.DistilBertForSequenceClassification(config)
        arguments = transformers.TrainingArguments(
            "run", max_steps=3, **line, **settings, **batch, **quiet
        )
        trainer = transformers.Trainer(model, arguments, collate, rows, rows[:8])
        trainer.train(resumed)
        found.append((model.state_dict(), trainer.evaluate()["eval_loss"]))
    assert_close(found[1], found[0], rtol=1e-3, atol=1e-4)
    return found


@as_eager()
@pytest.mark.filterwarnings("ignore")
def test_lightning(compile):
    class Lit(lightning.LightningModule):
        def training_step(self, batch, _):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, 0.9)

    model, ((x, y),) = Lit(), batches(1, 20)
    model.net = network(nn.BatchNorm1d(8))
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 8)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    for epochs, resumed in (1, None), (2, "saved"):
        trainer = lightning.Trainer(max_epochs=epochs, gradient_clip_val=0.1, **quiet)
        trainer.fit(compile(model) if epochs == 1 else model, data, data, ckpt_path=resumed)
        trainer.save_checkpoint("saved")
    return model.state_dict()
