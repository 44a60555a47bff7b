"""Timed hooks for the loss and the gradients of a batch. Every gradient of a simulation comes from here."""

import itertools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from gradwire import launcher
from gradwire.comm.transport import Transport, connect
from gradwire.config.options import convert
from gradwire.data import Data
from gradwire.data.examples import Batch, Examples
from gradwire.devices import find_device, is_xla
from gradwire.errors import ConfigError
from gradwire.models import Model
from gradwire.models.modes import evaluating
from gradwire.models.personal import personal_names
from gradwire.models.pretrained.freezing import frozen_head
from gradwire.models.zoo import check_inputs
from gradwire.randomness import Key, borrowed_globals, keyed_torch, rekey_globals, rekey_torch
from gradwire.task import fast
from gradwire.task.fast.perceptron import Perceptron
from gradwire.task.fast.rewrites import Factors, Rewrites
from gradwire.task.flat import FlatModel, as_state_dict
from gradwire.task.loaders import Loader
from gradwire.task.objective import (
    Loss,
    Metrics,
    accuracies,
    checked_loss,
    checked_metrics,
    cross_entropy,
    misfit,
)
from gradwire.task.sync_batchnorm import SyncBatchNorm, check_layers
from gradwire.task.xla import XLA
from gradwire.timer import Timer

Precision = Literal["float32", "bfloat16"]

_TEST_BATCH_EXAMPLES, _TEST_BATCH_BYTES = 100, 2**28  # the most in one, and about its largest tensor
_LONE_EXAMPLE = (
    "has a BatchNorm layer that cannot train on a batch of one example, such as the last of an epoch. "
    "Use GroupNorm or LayerNorm, or a batch_size and a partition that leave no example alone."
)


class Dispatcher:
    """A model on a data set.

    `model` is a module, or a name or table as under `[model]`. `loss` and `metrics` take outputs and
    targets, and return means over the batch; they default to classification. Under mpirun or torchrun the
    loaders give this rank's share. `rewrite` allows faster forms of some operations on the CPU.
    `sync_batchnorm` has BatchNorm take its statistics over all the ranks' batches.

    The members that docs/python.md lists are public. The others serve the simulation.
    """

    sync_batchnorm: SyncBatchNorm | None = None
    xla: XLA | None = None
    head: nn.Module | None = None  # runs in place of `model` while `data` holds a frozen backbone's features

    def __init__(
        self,
        device: torch.device | str,
        timer: Timer,
        model: nn.Module | Model | str | dict[str, Any],
        data: Data,
        *,
        seed: int = 0,
        precision: Precision = "float32",
        loss: Loss | None = None,
        metrics: Metrics | None = None,
        transport: Transport | None = None,
        personal: Sequence[str] = (),
        rewrite: bool = True,
        sync_batchnorm: bool = False,
    ) -> None:
        started = launcher.detect()
        self.device = find_device(device, started.local_rank if started else 0)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.timer, self.seed, self.data = timer, seed, data.to(self.device)
        self.transport = transport or connect(device=self.device)
        if loss is None and data.classes is None:
            raise ConfigError('the targets are not class labels, so name a loss: "file.py:function".', "loss")
        self.loss_name = "loss" if loss else "cross_entropy_loss"
        self.loss = checked_loss(loss) if loss else cross_entropy
        self._bfloat16 = convert("precision", Precision, precision) == "bfloat16"
        self._epoch = itertools.count()
        if is_xla(device):
            self.xla = XLA(
                lambda: started.local_rank if started else self.transport.rank, timer, self._bfloat16
            )
        self._rewrites = Rewrites() if rewrite and self.device.type == "cpu" and not self.xla else None
        self._classifies = loss is None and metrics is None and data.train.labels.ndim == 1

        if not isinstance(model, nn.Module):
            table = convert("model", Model, model)
            check_inputs(table.name, self._sample(), data.classes)
            model = table.create(data.input_shape, data.classes, seed)
            sync_batchnorm |= table.sync_batchnorm
        assert isinstance(model, nn.Module)
        if sync_batchnorm and self.xla:
            raise ConfigError('does not work on "xla", where a step is one graph.', "model.sync_batchnorm")
        if sync_batchnorm:
            self.sync_batchnorm = SyncBatchNorm(lambda: self.transport, timer)
        self.model = model.to(self.device, torch.float32)
        if not (self.model.training or frozen_head(self.model)):
            self.model.train()
        self._users_code = bool(loss or metrics) or not all(
            type(layer).__module__.startswith(("torch.", "gradwire.")) for layer in self.model.modules()
        )
        default_metrics = accuracies if self._try_model(default_loss=loss is None) else None
        if str(getattr(loss, "__module__", "")).startswith("torch.nn."):
            self._try_loss()
        self._metrics = checked_metrics(metrics, self.loss_name) if metrics else default_metrics
        self.flatten(personal)
        self.train_dataloader()
        self.test_dataloader()

    def flatten(self, personal: Sequence[str] = ()) -> None:
        """Lay out the parameters that require gradients. Call it again after freezing or unfreezing any."""
        check_layers(self.model, self.sync_batchnorm is not None)
        self.flat = FlatModel(self.model, self.device, personal_names(self.model, personal))
        self.parameters = self.flat.parameters

    @property
    def network(self) -> nn.Module:
        """What the batches go through."""
        return self.model if self.head is None else self.head

    @property
    def test_batch(self) -> int:
        """The examples that are evaluated at once. It follows from shapes alone, never from the processes."""
        scores = math.prod(self.data.test.labels.shape[1:]) * (self.data.classes or 1)
        entries = max(16 * math.prod(self.data.input_shape), scores)
        return min(max(_TEST_BATCH_BYTES // (4 * entries), 1), _TEST_BATCH_EXAMPLES)

    def train_dataloader(self, batch_size: int = 128) -> Loader:
        """This rank's share of the training set. Each pass over it is a new epoch, in a new order."""
        loader = Loader(self.data.train, batch_size, self.transport, self.timer, self.seed, self._epoch)
        self.len_train_loader = len(loader)
        return loader

    def test_dataloader(self, batch_size: int = 128) -> Loader:
        """This rank's share of the test set."""
        loader = Loader(self.data.test, batch_size, self.transport, self.timer)
        self.len_test_loader = len(loader)
        return loader

    def batch_loss(self, batch: Batch) -> tuple[float, dict[str, float]]:
        """The training loss and metrics of a batch. The model is left as it was."""
        buffers = [(part, part.read()) for part in (self.flat.buffers, self.flat.personal_buffers)]
        try:
            with torch.no_grad():
                _, metrics = self._forward(batch)
        finally:
            for part, vectors in buffers:
                part.write(vectors)
        return metrics[self.loss_name], metrics

    def batch_loss_with_gradients(self, batch: Batch) -> tuple[float, list[Tensor], dict[str, float]]:
        """The loss, a gradient for each of `parameters`, and the metrics.

        The gradients are views into one flat vector, valid until the next call. They are also the
        parameters' `.grad`, so a torch optimizer can step.
        """
        loss, metrics = self._forward(batch)
        with self.timer("batch.backward"):
            gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            with torch.no_grad():  # in PyTorch 2.9, an unused parameter's zeros require a gradient
                torch._foreach_copy_(self.flat.gradients, [gradient.to_dense() for gradient in gradients])
            for parameter, gradient in zip(self.parameters, self.flat.gradients, strict=True):
                parameter.grad = gradient
        return metrics[self.loss_name], self.flat.gradients, metrics

    def batch_step(self, batch: Batch, lr: float) -> tuple[float, dict[str, float]]:
        """Take a step of plain SGD, without storing the gradient. Returns the loss and metrics before it."""
        loss, metrics = self._forward(batch)
        factors: list[Factors] = []
        with (
            self.timer("batch.backward"),
            self._rewrites.factoring(factors) if self._rewrites else nullcontext(),
        ):
            gradients = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        with self.timer("batch.step"), torch.no_grad():
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                if gradient is not None:
                    parameter.add_(gradient, alpha=-lr)
            for weights, left, right in factors:
                if any(weights is parameter for parameter in self.parameters):
                    fast.products.product(weights, left, right, -lr)
        return metrics[self.loss_name], metrics

    def perceptron(self, batch_size: int) -> Perceptron | None:
        """The compiled form of `batch_step`, if the model is a plain chain of linear layers that classifies."""
        if not (self._rewrites and self._classifies) or self._bfloat16 or len(self.flat.personal_weights):
            return None
        return Perceptron.of(self.flat, self._sample(), batch_size)

    def predict(self, inputs: Tensor) -> Tensor:
        """The outputs in evaluation mode."""
        with evaluating(self.model):
            return self._outputs(inputs)

    def evaluate_predictions(self, logits: Tensor, labels: Tensor) -> dict[str, float]:
        """The loss and the metrics of some outputs."""
        return self.report(self.loss(logits.detach(), labels), logits, labels)

    def test(self) -> dict[str, float]:
        """The loss and metrics over the whole test set. Every rank must call it, and gets the same."""
        return self.evaluate(self.data.test)

    def evaluate(self, examples: Examples) -> dict[str, float]:
        """The loss and metrics over some examples, each counted once, shared out over the ranks."""
        size = self.test_batch
        starts = range(0, len(examples), size)[self.transport.rank :: self.transport.size]
        batches = {start: np.arange(start, min(start + size, len(examples))) for start in starts}
        scores = dict(zip(batches, self.score(examples, list(batches.values())), strict=True))
        totals: dict[str, float] = {}
        everyone = self.transport.share("evaluation", scores)
        for start, metrics in sorted(item for part in everyone for item in part.items()):
            for name, mean in metrics.items():
                totals[name] = totals.get(name, 0.0) + mean * min(size, len(examples) - start)
        return {name: total / len(examples) for name, total in totals.items()}

    def score(self, examples: Examples, batches: Sequence[np.ndarray]) -> list[dict[str, float]]:
        """The loss and metrics of some batches of indices, in evaluation mode and on this rank alone."""
        scores = []
        with evaluating(self.model), borrowed_globals():
            for indices in batches:
                with self.timer("evaluation"):
                    self.rekey("evaluation", int(indices[0]))
                    inputs, targets = examples.batch(indices)
                    outputs = self.xla.outputs(self.network, inputs) if self.xla else self._outputs(inputs)
                    scores.append(self.evaluate_predictions(outputs, targets.to(self.device)))
        return scores

    def rekey(self, *key: Key) -> None:
        """Key what the model draws: torch's global stream and, for a user's code, numpy's and `random`'s."""
        if self._users_code:
            rekey_globals(self.seed, *key)
        rekey_torch(self.seed, *key, device=self.device)

    def activation_bytes(self, batch_size: int) -> int:
        """About how much memory a batch's forward pass keeps for its backward pass."""
        inputs = self._sample()
        saved: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.nbytes
            return tensor

        hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
        with evaluating(self.model), keyed_torch(self.seed, "activations"), torch.enable_grad(), hooks:
            self._outputs(inputs)
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            saved.pop(tensor.untyped_storage().data_ptr(), None)
        return sum(saved.values()) * batch_size // len(inputs)

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the model's state on the CPU, which loads into the unmodified model."""
        return self.flat.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Load what `state_dict` gave."""
        self.model.load_state_dict(state if hasattr(state, "_metadata") else as_state_dict(self.model, state))

    def autocast(self) -> AbstractContextManager[Any]:
        """The context of a forward pass in the run's precision."""
        return torch.autocast(self.device.type, torch.bfloat16) if self._bfloat16 else nullcontext()

    def _sample(self) -> Tensor:
        return self.data.train.batch(np.arange(min(2, len(self.data.train))))[0]

    def _outputs(self, inputs: Tensor) -> Tensor:
        inputs, model = inputs.to(self.device), self.network
        if inputs.dim() == 4:
            inputs = inputs.contiguous(memory_format=self._memory_format)
        with self.autocast():
            outputs: Tensor = model(inputs)
        return outputs.float() if self._bfloat16 and isinstance(outputs, Tensor) else outputs

    def _forward(self, batch: Batch) -> tuple[Tensor, dict[str, float]]:
        inputs, targets = batch[0], batch[1].to(self.device)
        try:
            if self.xla:
                loss, outputs = self.xla.step(self.network, inputs, targets, self.loss)
            else:
                with self.timer("batch.forward"):
                    with self._rewrites or nullcontext(), self.sync_batchnorm or nullcontext():
                        outputs = self._outputs(inputs)
                    loss = self.loss(outputs, targets)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise ConfigError(_LONE_EXAMPLE, "model") from None
        with self.timer("batch.evaluate"):
            return loss, self.report(loss, outputs, targets)

    @torch.no_grad()
    def report(self, loss: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        """A batch's loss and metrics, as numbers."""
        metrics = self._metrics(outputs, targets) if self._metrics else {}
        return {self.loss_name: loss.item(), **{name: float(value) for name, value in metrics.items()}}

    def _try_loss(self) -> None:
        """Some of PyTorch's losses, such as Huber's, refuse integer targets only in the backward pass."""
        inputs, targets = self.data.train.batch(np.arange(min(2, len(self.data.train))))
        with keyed_torch(self.seed, "lazy layers"):
            outputs = self.predict(inputs)
        if isinstance(outputs, Tensor) and outputs.is_floating_point():
            with torch.enable_grad():
                loss = self.loss(outputs := outputs.clone().requires_grad_(), targets.to(self.device))
            try:
                # The node alone: the autograd engine must not start in a process that will fork.
                loss.grad_fn and loss.grad_fn(torch.ones_like(loss))  # type: ignore[operator]
            except RuntimeError as error:
                raise misfit(error, outputs, targets) from None

    def _try_model(self, default_loss: bool) -> bool:
        """Whether the model gives a score for each class.

        It gets channels_last, which is faster, unless it cannot take that (`x.view` cannot).
        """
        inputs = self._sample()
        with evaluating(self.model), keyed_torch(self.seed, "lazy layers"):
            try:
                self._memory_format = torch.channels_last
                outputs = self._outputs(inputs)
            except RuntimeError:
                self._memory_format = torch.contiguous_format
                outputs = self._outputs(inputs)
        classes, rank = self.data.classes or 0, self.data.train.labels.ndim + 1
        scores = isinstance(outputs, Tensor) and outputs.dim() == rank and 0 < classes <= outputs.shape[1]
        if default_loss and not scores:
            gives = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs).__name__
            raise ConfigError(
                f"must give a score for each of the data's {classes} classes, "
                f"but gives {gives} for {len(inputs)} examples.",
                "model",
            )
        return scores
