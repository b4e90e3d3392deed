"""The training loop of every network. Importing it loads Lightning, which takes seconds, so import it only to train."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from blackbox_audit.cache import storage
from blackbox_audit.cache.context import Metrics, StageContext
from blackbox_audit.config.training import TrainingConfig
from blackbox_audit.errors import AuditError
from blackbox_audit.torch_utils.seeding import fork_and_seed_rng, seed_rng
from blackbox_audit.training.batches import BatchIterator
from blackbox_audit.training.isolation import isolate_lightning
from blackbox_audit.training.optimizer import build_optimizer
from blackbox_audit.training.schedule import compute_learning_rate, count_epochs

LossFunction = Callable[[Any, Tensor, Tensor], Tensor]
"""Maps the network, a batch of images and their labels to the mean loss."""

StepCallback = Callable[[int, float], None]
"""Called before each step with the epoch and the completed fraction of all steps."""

CHECKPOINT_INTERVAL_SECONDS = 2.0


def compute_classification_loss(network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(network(images), labels)


class TensorDataModule(LightningDataModule):
    def __init__(self, images: Tensor, labels: Tensor, recipe: TrainingConfig) -> None:
        super().__init__()
        self.images, self.labels, self.recipe = images, labels, recipe

    def create_batch_iterator(self) -> BatchIterator:
        return BatchIterator(self.images, self.labels, self.recipe.batch_size, self.recipe.flip, self.recipe.shift)

    def train_dataloader(self) -> range:
        """One item for each epoch: Lightning's overhead for a batch exceeds the time of a small network's step."""
        return range(1)


def train_model(
    context: StageContext,
    network: nn.Module,
    data_module: TensorDataModule,
    name: str = "training",
    loss_function: LossFunction = compute_classification_loss,
    before_step: StepCallback | None = None,
) -> None:
    """Train `network` in place with `data_module.recipe`, and leave it in eval mode on `context.device`.

    `name` identifies the checkpoint, so it must be unique within a stage. Dropout and the loss may draw from torch's
    global generator.
    """
    seed = int(torch.randint(2**56, ()))
    steps_per_epoch = len(data_module.create_batch_iterator())
    epoch_count = count_epochs(data_module.recipe, steps_per_epoch)
    with (
        fork_and_seed_rng(seed, context.device),
        context.create_progress_bar(epoch_count * steps_per_epoch, name) as progress_bar,
    ):
        module = ClassifierModule(
            context, network, data_module, name, loss_function, before_step, seed, epoch_count, progress_bar
        )
        if module.epoch < epoch_count:
            with isolate_lightning():
                Trainer(
                    accelerator=context.device.type,
                    devices=[context.device.index or 0] if context.device.type == "cuda" else 1,
                    plugins=[LightningEnvironment()],  # Under Slurm too, each job has a world size of 1.
                    max_epochs=epoch_count - module.epoch,
                    barebones=True,
                ).fit(module.train(), datamodule=data_module)
    network.to(context.device).eval().zero_grad()


class ClassifierModule(LightningModule):
    """Wraps any network as a LightningModule, with a checkpoint of plain tensors after each epoch."""

    def __init__(
        self,
        context: StageContext,
        network: nn.Module,
        data_module: TensorDataModule,
        name: str,
        loss_function: LossFunction,
        before_step: StepCallback | None,
        seed: int,
        epoch_count: int,
        progress_bar: tqdm,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.context, self.recipe, self.name, self.seed = context, data_module.recipe, name, seed
        self.network = network.to(context.device)
        self.loss_function, self.before_step, self.progress_bar = loss_function, before_step, progress_bar
        self.batches = data_module.create_batch_iterator()
        self.total_steps = epoch_count * len(self.batches)
        self.optimizer = build_optimizer(network, data_module.recipe)
        self.loss_sum = torch.zeros((), device=context.device)
        self.history: list[Metrics] = []
        self.checkpoint_path = context.checkpoint_directory and context.checkpoint_directory / f"{name}.pt"
        self.last_checkpoint_time = time.monotonic()
        self.sigterm_handler = signal.getsignal(signal.SIGTERM)
        if self.checkpoint_path and (checkpoint := storage.load_tensors(self.checkpoint_path, context.device)):
            network.load_state_dict(checkpoint["network"])
            self.optimizer.load_state_dict(checkpoint["optimizer"])
            for metrics in checkpoint["history"]:
                self._record_metrics(metrics)
            progress_bar.update(self.epoch * len(self.batches))

    @property
    def epoch(self) -> int:
        return len(self.history)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer

    def on_train_start(self) -> None:
        # Lightning's SIGTERM handler would exit with status 0, and prevent Slurm from requeueing the job.
        if threading.current_thread() is threading.main_thread() and self.sigterm_handler is not None:
            signal.signal(signal.SIGTERM, self.sigterm_handler)

    def training_step(self, *_: Any) -> None:
        """Train for one epoch."""
        seed_rng(self.seed + self.epoch, self.context.device)
        self.loss_sum.zero_()
        for step, batch in enumerate(self.batches, self.epoch * len(self.batches)):
            completed_fraction = (step + 0.5) / self.total_steps
            for group in self.optimizer.param_groups:
                group["lr"] = compute_learning_rate(self.recipe, self.epoch, completed_fraction)
            if self.before_step:
                self.before_step(self.epoch, completed_fraction)
            self._run_optimizer_step(*batch)
            self.progress_bar.update()

    def on_train_epoch_end(self) -> None:
        mean_loss = self.loss_sum.item() / len(self.batches)
        if not self.loss_sum.isfinite():
            raise AuditError(
                f"{self.context.name}: the loss is no longer finite ({mean_loss}) in epoch {self.epoch}. "
                f"Lower the recipe's learning_rate, which is {self.recipe.learning_rate:g}."
            )
        self._record_metrics({f"{self.name}/epoch": self.epoch, f"{self.name}/loss": mean_loss})
        if self.checkpoint_path and time.monotonic() - self.last_checkpoint_time >= CHECKPOINT_INTERVAL_SECONDS:
            state = {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}
            storage.save_tensors({**state, "history": self.history}, self.checkpoint_path)
            self.last_checkpoint_time = time.monotonic()

    def _run_optimizer_step(self, images: Tensor, labels: Tensor) -> None:
        self.optimizer.zero_grad()
        with self.context.autocast():
            loss = self.loss_function(self.network, images, labels)
        loss.backward()
        self.optimizer.step()
        self.loss_sum += loss.detach()

    def _record_metrics(self, metrics: Metrics) -> None:
        self.history.append(metrics)
        self.context.log(metrics)
