"""The surrogates' training set, labeled by the oracle."""

from collections.abc import Callable

import torch
from torch import Tensor

from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.training import TrainingConfig
from blackbox_audit.constants import NULL
from blackbox_audit.errors import AuditError
from blackbox_audit.training.trainer import TensorDataModule


class OracleLabeledDataModule(TensorDataModule):
    """A training set extended once per round. Rejected images get the label `null_class`, or are dropped if None."""

    def __init__(
        self,
        context: StageContext,
        query_oracle: Callable[..., Tensor],
        training_config: TrainingConfig,
        null_class: int | None = None,
    ) -> None:
        super().__init__(torch.empty(0), torch.empty(0), training_config)
        self.context, self.query_oracle, self.null_class = context, query_oracle, null_class
        self.rounds: list[dict[str, int]] = []

    def label_and_append(self, new_images: Tensor, relabel: bool = False) -> Tensor:
        """Query the labels of `new_images` and append them. With `relabel`, query the existing images again too.

        Return the oracle's labels for all queried images.
        """
        round_number = len(self.rounds) + 1
        is_first_round = round_number == 1
        images = torch.cat([self.images, new_images]) if relabel and not is_first_round else new_images
        with self.context.create_progress_bar(len(images), f"round {round_number}, labeling") as progress_bar:
            labels = oracle_labels = self.query_oracle(images, progress_bar.update)
        rejected_mask = labels == NULL
        replaces_dataset = relabel or is_first_round
        if replaces_dataset and rejected_mask.all():
            raise AuditError(
                f"The defense rejected all {len(images)} of the attacker's images in round {round_number}, so the "
                "surrogate's training set is empty. This is not evidence of robustness."
            )
        if self.null_class is None:
            images, labels = images[~rejected_mask], labels[~rejected_mask]
        else:
            labels = labels.masked_fill(rejected_mask, self.null_class)
        if not replaces_dataset:
            images, labels = torch.cat([self.images, images]), torch.cat([self.labels, labels])
        self.images, self.labels = images, labels
        round_record = {
            "round": round_number,
            "queries": len(rejected_mask),
            "nulls": int(rejected_mask.sum()),
            "images": len(images),
        }
        self.rounds.append(round_record)
        self.context.log(dict(round_record))
        return oracle_labels
