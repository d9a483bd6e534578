"""The random programs of `tests/fuzz`, trained on a GPU."""

import copy

from tests.fuzz import trainers
from tests.fuzz.comparison import judge
from tests.fuzz.programs import generate


def verdict_on(gpu, seed):
    def on_the_gpu(program, model):
        options, model = program.batching.options(), copy.deepcopy(model).to(gpu)
        (step, model, optimizer), calls = trainers._executor(program, model, options), []
        for call in program.calls():
            calls.append([y.cpu() for y in step(*(x.to(gpu) for x in call))])
            trainers._decay(optimizer)
        state = dict(model.named_parameters()) | dict(model.named_buffers())
        return trainers._record(calls, {name: x.cpu() for name, x in state.items()})

    return judge(generate(seed), [on_the_gpu])
