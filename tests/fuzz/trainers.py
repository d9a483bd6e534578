"""The ways to train a program. Each gives its results and its final state by name."""

import copy
import math
import tempfile
from pathlib import Path

import onnxruntime
import torch
from safetensors.numpy import load_file

import tilegrad
from tests.fuzz.programs import Batching

DECAY = 0.5  # of the learning rates, after each call


def _record(calls, state):
    names = ("output", "loss")
    results = {
        f"{name} of call {i}": y
        for i, call in enumerate(calls)
        for name, y in zip(names, call, strict=True)
    }
    return {k: torch.as_tensor(x).detach().flatten().double() for k, x in (results | state).items()}


def _kept(results, mode):
    """What an output mode keeps along the first axis."""
    results = torch.stack(results)
    return {"All": results, "Final": results[-1], "Sum": results.sum(0)}[mode]


def _decay(optimizer):
    for group in optimizer.param_groups:
        group["lr"] *= DECAY


def _buffers_of(model):
    return {name: x.detach().clone() for name, x in model.named_buffers()}


def eagerly(program, model, dtype):
    model, batching = copy.deepcopy(model).to(dtype), program.batching
    optimizer, calls = program.recipe.eager(list(model.parameters())), []
    buffers = [_buffers_of(model)] * batching.replicas

    def micro_batch(replica, x, tokens):
        model.load_state_dict(buffers[replica], strict=False)
        y, loss = model(x.to(dtype), tokens)
        loss.backward()
        buffers[replica] = _buffers_of(model)
        return y.detach().clone(), loss.detach()

    for call in program.calls():
        pieces, rounds = (
            zip(*(x.tensor_split(math.prod(batching[:3])) for x in call), strict=True),
            [],
        )
        for _ in range(batching.iterations):
            optimizer.zero_grad()
            for _ in range(batching.accumulation):
                results = [micro_batch(i, *next(pieces)) for i in range(batching.replicas)]
                rounds.append([torch.stack(each) for each in zip(*results, strict=True)])
            gradients = [w.grad for w in model.parameters() if w.grad is not None]
            for g in gradients if batching.reduction == "Mean" else ():
                g /= batching.accumulation * batching.replicas
            program.recipe.clip(gradients)
            optimizer.step()
            if batching.shares_buffers:
                buffers[:] = buffers[:1] * batching.replicas
        calls.append([_kept(each, batching.output) for each in zip(*rounds, strict=True)])
        _decay(optimizer)
    return _record(calls, dict(model.named_parameters()) | buffers[0])


def _executor(program, model, options):
    model = copy.deepcopy(model)
    optimizer = program.recipe.compiled(list(model.parameters()))
    return tilegrad.trainingModel(model, options, optimizer), model, optimizer


def _compiled(program, model, options):
    (step, model, optimizer), calls = _executor(program, model, options), []
    for call in program.calls():
        calls.append(step(*call))
        _decay(optimizer)
    return _record(calls, dict(model.named_parameters()) | dict(model.named_buffers()))


def with_native_kernels(program, model):
    return _compiled(program, model, program.batching.options())


def without_native_kernels(program, model):
    return _compiled(program, model, program.batching.options().useNativeKernels(False))


def on_the_simulator(program, model):
    return _compiled(program, model, program.batching.options().useIpuModel(True))


def from_the_export(program, model):
    batching, calls = program.batching, []
    step, model, _ = _executor(program, model, batching.options())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with tempfile.TemporaryDirectory() as folder:
        example = program.inputs(batching.accumulation * batching.replicas)
        step.exportTrainingGraph(path := Path(folder, "step.onnx"), *example)
        session = onnxruntime.InferenceSession(path, options)
        state = load_file(path.with_suffix(".safetensors"))
    (output,) = (y.name for y in session.get_outputs() if y.name.startswith("output"))
    wanted = [output, "loss", *(f"{name}.next" for name in state)]
    for call in program.calls():
        updates = []
        for x, tokens in zip(*(x.chunk(batching.iterations) for x in call), strict=True):
            y, loss, *new = session.run(wanted, {"x": x.numpy(), "tokens": tokens.numpy(), **state})
            state = dict(zip(state, new, strict=True))
            updates.append((torch.tensor(y), torch.tensor(loss)))
        calls.append([_kept(each, batching.output) for each in zip(*updates, strict=True)])
        state |= {name: (x * DECAY)[...] for name, x in state.items() if name.endswith(".lr")}
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    return _record(calls, {name: state[name] for name in names})


def with_jit(program, model):
    model, calls = copy.deepcopy(model), []
    optimizer = program.recipe.eager(list(model.parameters()))

    @tilegrad.jit
    def step(x, tokens):
        optimizer.zero_grad()
        y, loss = model(x, tokens)
        loss.backward()
        program.recipe.clip([w.grad for w in model.parameters() if w.grad is not None])
        y = y.detach().clone()
        optimizer.step()
        return y, loss.detach()

    for call in program.calls():
        calls.append(step(*call))
        _decay(optimizer)
    return _record(calls, dict(model.named_parameters()) | dict(model.named_buffers()))


def as_far_as_taken(program, trainer):
    """An IPU has one size, and none from data. An export may refuse a batch of 1 or 0."""
    if trainer is on_the_simulator:
        plain = (
            x._replace(wiring="plain") if x.wiring == "on some rows" else x for x in program.layers
        )
        return program._replace(later_rows=program.shape[:1], layers=tuple(plain))
    if trainer is with_jit:
        return program._replace(batching=Batching())
    if trainer is from_the_export:
        return program._replace(later_rows=tuple(n for n in program.later_rows if n > 1))
    return program


TRAINERS = (with_native_kernels, without_native_kernels, on_the_simulator, from_the_export)
