"""Makes the program of one weight update from a traced micro-batch."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilegrad_compiler.core.dtypes import FLOAT16, FLOAT32, FLOAT64, INT64
from tilegrad_compiler.core.values import Origin, Value, constant, interpreting, op
from tilegrad_compiler.functions.shaping import select
from tilegrad_compiler.graph.builder import RANDOM_STATE, GraphBuilder
from tilegrad_compiler.graph.nodes import GraphValue
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.training import gradients as processing
from tilegrad_compiler.training.batching import Batching, MicroBatches, Outcome
from tilegrad_compiler.training.boundary import Parts, parts_of
from tilegrad_compiler.training.collectives import Exchanges, Peers
from tilegrad_compiler.training.optimizers import Training, UpdateRule
from tilegrad_compiler.training.program import (
    NEXT,
    HostTensor,
    Hyperparameter,
    OptimizerState,
    Output,
    OwnState,
    Program,
    RandomState,
    ReplicaCopies,
    Slot,
)
from tilegrad_compiler.training.step import FINAL, TracedStep


def assemble(step: TracedStep, batching: Batching | None = None) -> Program:
    """By default the program takes one micro-batch."""
    assembly = _Assembly(step, batching or Batching())
    with interpreting(assembly.builder):
        return assembly.build()


class _Assembly:
    def __init__(self, step: TracedStep, batching: Batching) -> None:
        micro_batch = None if batching == Batching() else partial(assemble, step)
        if batching.stores:
            step = replace(step, outputs=step.outputs | step.stored)
        if step.training and step.training.accumulator == FLOAT16:  # a total could overflow
            batching = batching._replace(is_running_mean=True)
        self.step, self.training, self.batching = step, step.training, batching
        names = (*step.outputs, *step.updated_anchors)
        self.keeping = {name: step.keeping.get(name, batching.keeping) for name in names}
        self.builder = GraphBuilder()
        self.program = Program(
            self.builder.graph,
            list(step.arguments),
            {RANDOM_STATE: RandomState()},
            iterations=batching.iterations,
            step=step,
            micro_batch=micro_batch,
        )
        self.state = {k: self._input(k, s.value, HostTensor(k)) for k, s in step.state.items()}
        self.next: dict[GraphValue, Value] = {}
        self.loops = batching.accumulation * batching.replicas > 1

    def build(self) -> Program:
        step, builder = self.step, self.builder
        inputs: dict[Value, Value] = {s.value: self.state[k] for k, s in step.state.items()}
        if step.random_state:
            inputs[step.random_state] = builder.continue_random_streams(step.streams)
        if step.loss_scale:
            inputs[step.loss_scale] = self._loss_scale()
        parts = parts_of(step, step.boundary) if step.boundary else None
        keeping = self.keeping | dict.fromkeys(parts.handed_over if parts else (), FINAL)
        outcome = self._micro_batches(
            MicroBatches(parts.micro_batch if parts else step, self.batching, keeping, inputs)
        )
        builder.origin = Origin(phase="update")
        if peers := self.batching.peers:
            outcome = self._exchanged(outcome, peers)
        self.next |= {self.state[name]: value for name, value in outcome.changed.items()}
        if scale := step.loss_scale and inputs[step.loss_scale]:
            outcome = outcome._replace(gradients=processing.scaled(outcome.gradients, 1 / scale))
        if parts:
            self._traced_update(parts, outcome, inputs)
        elif self.training:
            self._update(self.training, outcome, scale)
        for name, weight in step.updated_anchors.items():
            outcome.outputs[name] = self._for_each_micro_batch(name, self.next[self.state[weight]])
        for name, value in outcome.outputs.items():
            self._output(name, value)
        if isinstance(random_state := builder.random_state, GraphValue):
            self.next[random_state] = random_state + constant([0, 1], INT64)
        for old, new in self.next.items():
            builder.output(f"{old.source.name}{NEXT}", new)
        return self.program

    def _input(self, name: str, like: Value, slot: Slot) -> GraphValue:
        value = self.builder.input(name, like)
        self.program.state[str(value.source.name)] = slot
        return value

    def _setting(self, key: str) -> Value:
        return self._input(name := f"optimizer.{key}", Value((), FLOAT64), Hyperparameter(name))

    def _loss_scale(self) -> Value:
        scale = self._setting("loss_scaling").cast(FLOAT32)
        if not (self.training and self.training.adapts_scale):
            return scale
        slot = OwnState(processing.FIRST_ADAPTATION)
        self.adaptation = self._input(
            "optimizer.loss_scale_adaptation", constant(slot.initial), slot
        )
        return processing.adapted_scale(scale, self.adaptation)

    def _micro_batches(self, micro_batches: MicroBatches) -> Outcome:
        step, pieces = self.step, self.batching.pieces
        arguments = [
            self.builder.input(
                k, Value((x.shape[0] * pieces, *x.shape[1:]), x.dtype) if x.ndim else x
            )
            for k, x in step.arguments.items()
        ]
        if not self.loops:
            return micro_batches.one(arguments, [self.state[name] for name in step.changed], None)
        copies = {name: self._replica_copies(name) for name in step.changed}
        rows = {name: self._for_each_replica(self.state[name], copies[name]) for name in copies}
        outcome = micro_batches.all(arguments, rows, self.training and self.training.accumulator)
        for name, value in outcome.changed.items():
            if others := copies[name]:
                self.next[others] = narrow(value, 0, 1, self.batching.replicas)
        return outcome._replace(changed={k: select(x, 0, 0) for k, x in outcome.changed.items()})

    def _replica_copies(self, name: str) -> GraphValue | None:
        """Buffers that are not shared go their own ways. Weights are always shared."""
        x, count = self.step.state[name].value, self.batching.replicas - 1
        if self.batching.shares_buffers or not count or name in self.step.gradients:
            return None
        like = Value((count, *x.shape), x.dtype)
        return self._input(f"{name}.replicas", like, ReplicaCopies(name, count))

    def _for_each_replica(self, first: Value, others: Value | None) -> Value:
        if others is None:
            return first.expand(self.batching.replicas, *first.shape)
        return op.Concat(first.reshape(1, *first.shape), others, axis=0)

    def _for_each_micro_batch(self, name: str, x: Value) -> Value:
        if not self.loops:
            return x
        rounds, keeping = self.batching.accumulation, self.keeping[name].mode
        x = x * rounds if keeping == "sum" else x
        return x.expand(*[rounds] * (keeping == "all"), self.batching.replicas, *x.shape)

    def _exchanged(self, outcome: Outcome, peers: Peers) -> Outcome:
        share = 1 / peers.processes if self.batching.is_mean else 1
        shared = {
            k: x
            for k, x in outcome.changed.items()
            if self.batching.shares_buffers or k in outcome.gradients
        }
        self.program.exchanged = self._contents(outcome, shared)
        exchange = Exchanges(peers, self.program.exchanged)
        totals = exchange(peers.add_up, processing.scaled(outcome.gradients, constant(share)))
        votes = exchange(peers.add_up, {k: x.cast(INT64) for k, x in outcome.conditions.items()})
        changed = outcome.changed | exchange(peers.take_first, shared)
        return Outcome(outcome.outputs, changed, totals, {k: x > 0 for k, x in votes.items()})

    def _contents(self, outcome: Outcome, shared: dict[str, Value]) -> str:
        """A line for each thing that is exchanged, and for what is then done with it."""
        assert self.training
        groups, scales_loss, adapts_scale, clips, *_ = self.training
        rules = {id(weight): rule for rule, weights in groups for weight in weights}
        lines = [f"the value of {k}, {Value(x.shape, x.dtype)}" for k, x in shared.items()]
        lines += [f"whether {name} has a gradient" for name in outcome.conditions]
        for name, g in outcome.gradients.items():
            rule = rules.get(id(self.step.state[name].host))
            how = rule.summary if rule else "no optimizer"
            lines.append(f"the gradient of {name}, {Value(g.shape, g.dtype)}, for {how}")
        flags = {
            "a mean of the gradients": self.batching.is_mean,
            "loss scaling": scales_loss,
            "automatic loss scaling": adapts_scale,
            "max_grad_norm": clips,
        }
        return "\n".join(sorted([*lines, *(flag for flag, is_on in flags.items() if is_on)]))

    def _update(self, training: Training, outcome: Outcome, scale: Value | None) -> None:
        gradients, conditions = outcome.gradients, outcome.conditions
        if scale and training.adapts_scale:
            is_finite = processing.all_finite(gradients)
            conditions = {k: conditions.get(k, is_finite) & is_finite for k in gradients}
            self.next[self.adaptation] = processing.next_adaptation(
                self.adaptation, scale, is_finite
            )
        if training.clips:
            gradients = processing.clipped(gradients, self._setting("max_grad_norm"))
        names = {id(state.host): name for name, state in self.step.state.items()}
        for number, (rule, parameters) in enumerate(training.groups):
            settings = [self._setting(f"{number}.{key}") for key in rule.hyperparameters]
            for name in dict.fromkeys(names.get(id(p), "") for p in parameters):
                if name in gradients:
                    self._update_one(name, rule, gradients[name], settings, conditions.get(name))
        self.builder.origin = Origin(phase="update")

    def _traced_update(self, parts: Parts, outcome: Outcome, inputs: dict[Value, Value]) -> None:
        step, boundary, given = self.step, self.step.boundary, dict(inputs)
        assert boundary
        given |= {x: outcome.gradients[k].cast(x.dtype) for k, x in boundary.gradients.items()}
        given |= {x: outcome.changed[name] for name, x in boundary.state.items()}
        for name, x in parts.handed_over.items():
            last = outcome.outputs.pop(name)
            given[x] = select(last, 0, 0) if self.loops else last
        results = iter(parts.update(*(given.get(x, x) for x in parts.update.inputs)))
        self.next |= {self.state[name]: next(results) for name in step.updated}
        for name in (name for name in step.outputs if name not in outcome.outputs):
            outcome.outputs[name] = self._for_each_micro_batch(name, next(results))

    def _update_one(
        self,
        name: str,
        rule: UpdateRule,
        g: Value,
        settings: list[Value],
        condition: Value | None,
    ) -> None:
        self.builder.origin = Origin(name, phase="update")
        weight = self.state[name]
        state = [
            self._input(
                f"optimizer.{name}.{key}", rule.type_of(key, weight), OptimizerState(name, key)
            )
            for key in rule.state
        ]
        new = rule.apply(self.next.get(weight, weight), g, settings, state, condition)
        self.next.update(zip((weight, *state), new, strict=True))

    def _output(self, name: str, value: Value) -> None:
        like = self.step.outputs.get(name) or self.state[self.step.updated_anchors[name]]
        keeping, before = self.keeping[name], None
        if self.batching.iterations > 1 and keeping.mode != "all":
            before = self.builder.input(f"{name}.before", value)
            self.program.carried[name] = str(before.source.name)
        self.builder.output(name, before + value if before and keeping.mode == "sum" else value)
        self.program.outputs[name] = Output(keeping, Value(like.shape, like.dtype))
