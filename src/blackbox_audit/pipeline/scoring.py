"""The stages that score examples on the defense."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from blackbox_audit.cache.stages import Stage, StageRunner
from blackbox_audit.constants import NULL
from blackbox_audit.errors import AuditError
from blackbox_audit.oracle.session import Oracle, label_images
from blackbox_audit.results.metrics import Evaluation, compute_attack_success

# If more successes than these limits are rejected when queried again, the predictions depend on the query history.
_MAX_REJECTED_SUCCESS_FRACTION = 0.1
_MAX_REJECTED_SUCCESS_COUNT = 2


@dataclass(frozen=True, eq=False)
class Scorer:
    stages: StageRunner
    oracle: Stage[Oracle]
    evaluation: Evaluation

    def score_examples(
        self, stage_name: str, arrays: dict[str, np.ndarray], first_predictions: np.ndarray | None
    ) -> np.ndarray:
        """Return a new prediction for each of `arrays["adversarial"]`.

        `first_predictions` are earlier predictions for the same images, or NULL. For a stateful defense, a success
        among them counts, because the scoring query itself may trigger a detector.
        """
        images = torch.from_numpy(arrays["adversarial"]).to(self.stages.context.device)
        predictions = to_numpy(self.stages.run_stage(stage_name, label_images, oracle=self.oracle, images=images))
        # A built-in defense that was not probed may be randomized too.
        if first_predictions is None or self.evaluation.is_randomized is not False:
            return predictions
        was_success = compute_attack_success(first_predictions, arrays["labels"], arrays.get("targets"))
        tolerated_count = max(_MAX_REJECTED_SUCCESS_FRACTION * was_success.sum(), _MAX_REJECTED_SUCCESS_COUNT)
        if (was_success & (predictions == NULL)).sum() > tolerated_count:
            self.evaluation.is_stateful = True
        return np.where(was_success, first_predictions, predictions) if self.evaluation.is_stateful else predictions


def validate_clean_predictions(defense_name: str, predictions: Tensor, labels: Tensor) -> None:
    predicted_classes = predictions[predictions != NULL].unique().tolist()
    if not predicted_classes:
        reason = f"rejects all {len(predictions):,} clean test images, so its clean accuracy is 0"
    elif len(predicted_classes) == 1 and len(labels.unique()) > 1:
        reason = f"predicts class {predicted_classes[0]} for every clean test image that it accepts"
    elif not (predictions == labels).any():
        reason = f"classifies none of the {len(predictions):,} clean test images correctly"
    else:
        return
    raise AuditError(
        f"The defense {defense_name} {reason}. Its robustness cannot be measured. Check that it is trained, takes "
        "floats in [0, 1] shaped (N, C, H, W), and uses the same class indices as the labels."
    )


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().contiguous().numpy()
