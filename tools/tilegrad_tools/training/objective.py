"""An ONNX file together with a loss."""

from __future__ import annotations

from tilegrad import Error, identity_loss
from tilegrad.eager import Tensor, arange, nn, zeros_like
from tilegrad.eager.nn import functional
from tilegrad_tools.training.task import BINARY, CROSS_ENTROPY, PADDING, Task


class Objective(nn.Module):
    """Takes the file's inputs, the targets, and the share that each sample's terms count for."""

    def __init__(self, model: nn.OnnxModule, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task
        self._on_logits = task.prediction.kind == "scores" or (
            task.prediction.logits is not None
            and (task.loss, task.prediction.kind)
            in ((CROSS_ENTROPY, "distribution"), (BINARY, "probabilities"))
        )

    def forward(self, *columns: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and each sample's count of right answers."""
        *inputs, target, shares = columns
        prediction = self.task.prediction
        name = (self._on_logits and prediction.logits) or prediction.name
        (y,) = self.model.compute(dict(zip(self.model.input_names, inputs, strict=True)), [name])
        y = y.float() if y.element_size() < 4 else y
        terms, hits = self._by_class(y, target) if self.task.axis else self._by_element(y, target)
        loss = (_per_sample(terms) * shares.to(y.dtype)).sum()
        return identity_loss(loss, "none"), _per_sample(hits.long())

    def _by_element(self, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        target = target.to(y.dtype)
        if self.task.loss != BINARY:
            loss = functional.mse_loss if self.task.loss == "mse" else functional.l1_loss
            return loss(y, target, reduction="none"), zeros_like(y)
        is_real, answers = target != PADDING, y > (0 if self._on_logits else 0.5)
        terms = self._binary(y, target * is_real) * is_real
        return terms, (answers == (target > 0.5)) & is_real

    def _by_class(self, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        y, is_soft = y.movedim(self.task.axis, -1), target.is_floating_point()
        target = target.movedim(self.task.axis, -1).to(y.dtype) if is_soft else target
        hits = y.argmax(-1) == (target.argmax(-1) if is_soft else target)
        if self.task.loss == BINARY:
            if is_soft:
                return self._binary(y, target).mean(-1), hits
            is_own = target.unsqueeze(-1) == arange(y.shape[-1])
            return self._binary(y, is_own.to(y.dtype)).mean(-1) * (target != PADDING), hits
        y = y if self._on_logits else y.clamp(min=1e-30).log()
        operands = y.movedim(-1, 1), target.movedim(-1, 1) if is_soft else target
        return functional.cross_entropy(*operands, reduction="none"), hits

    def _binary(self, y: Tensor, target: Tensor) -> Tensor:
        if self._on_logits:
            return functional.binary_cross_entropy_with_logits(y, target, reduction="none")
        return functional.binary_cross_entropy(y.clamp(0, 1), target, reduction="none")


def _per_sample(x: Tensor) -> Tensor:
    return x.flatten(1).sum(1) if x.ndim > 1 else x


class AnyLoss(nn.Module):
    """For estimates: the mean square of the first float output stands for the user's loss."""

    def __init__(self, model: nn.OnnxModule) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        results = self.model(*inputs)
        for y in results if isinstance(results, tuple) else (results,):
            if y.is_floating_point():
                return functional.mse_loss(y, zeros_like(y))
        raise Error("The model has no float output to train.")
