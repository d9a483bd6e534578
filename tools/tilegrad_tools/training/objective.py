"""An ONNX file together with a loss."""

from __future__ import annotations

from typing import Any

from tilegrad import Error
from tilegrad.eager import Tensor, nn, zeros_like
from tilegrad.eager.nn import functional


class Objective(nn.Module):
    """Takes the file's inputs and then the targets."""

    def __init__(self, model: nn.OnnxModule, loss: str, output: str | None) -> None:
        super().__init__()
        output = output or model.output_names[0]
        if output not in model.output_names:
            raise Error(f"No output '{output}': the model has {', '.join(model.output_names)}.")
        self.model, self.kind, self.output = model, loss, output
        makers = (node.op_type for node in model.file.nodes if output in node.output)
        self.gives_probabilities = next(makers, "") in ("Softmax", "Sigmoid")

    def forward(self, *columns: Tensor) -> Tensor:
        return self.loss(self.predict(*columns[:-1]), columns[-1])

    def predict(self, *inputs: Tensor) -> Tensor:
        return self.prediction_in(self.model(*inputs))

    def prediction_in(self, results: Any) -> Tensor:
        results = results if isinstance(results, tuple) else (results,)
        prediction: Tensor = results[self.model.output_names.index(self.output)]
        if not prediction.is_floating_point():
            raise Error(f"The output '{self.output}' is not a float. Choose one with --prediction.")
        return prediction

    def loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        if self.kind == "cross-entropy":
            scores, target = self.for_classes(prediction, target)
            scores = scores.clamp(min=1e-30).log() if self.gives_probabilities else scores
            if target.is_floating_point():
                return functional.cross_entropy(scores, target.to(scores.dtype))
            return functional.cross_entropy(scores, target.long())
        if [n for n in target.shape if n != 1] != [n for n in prediction.shape if n != 1]:
            raise self._misfit(prediction, target)
        target = target.to(prediction.dtype).reshape(prediction.shape)
        if self.kind != "binary-cross-entropy":
            return (functional.mse_loss if self.kind == "mse" else functional.l1_loss)(
                prediction, target
            )
        if self.gives_probabilities:
            return functional.binary_cross_entropy(prediction, target)
        return functional.binary_cross_entropy_with_logits(prediction, target)

    def for_classes(self, scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The operands of cross-entropy. Labels may come as a column."""
        if scores.ndim == 1 or tuple(scores.shape[1:]) == (1,):
            raise Error(
                f"The output '{self.output}' has one number for each sample, and cross-entropy "
                "needs one for each class. Use --loss binary-cross-entropy, or mse."
            )
        if not target.is_floating_point() and scores.ndim == 2 and target.shape[1:] == (1,):
            target = target[:, 0]
        return self._classes_second(scores, target), target

    def _classes_second(self, scores: Tensor, target: Tensor) -> Tensor:
        """Sequences have their classes last, and images second. The targets' shape tells."""
        if target.is_floating_point():
            if scores.shape == target.shape and scores.ndim == 2:
                return scores
        elif scores.ndim > 1:
            is_second = (scores.shape[0], *scores.shape[2:]) == tuple(target.shape)
            if scores.shape[:-1] == target.shape and not (is_second and scores.ndim > 3):
                return scores.movedim(-1, 1)
            if is_second:
                return scores
        raise self._misfit(scores, target)

    def _misfit(self, prediction: Tensor, target: Tensor) -> Error:
        kind = "float" if target.is_floating_point() else "integer"
        return Error(
            f"The {self.kind} loss cannot compare the output '{self.output}', of shape "
            f"{list(prediction.shape)}, with {kind} targets of shape {list(target.shape)}."
        )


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
