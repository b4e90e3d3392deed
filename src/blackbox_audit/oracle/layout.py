"""Detection of a defense that expects (N, H, W, C) images but does not fail on (N, C, H, W)."""

from torch import Tensor

from blackbox_audit.cache.context import StageContext
from blackbox_audit.errors import AuditError
from blackbox_audit.oracle.session import Oracle

LAYOUT_PROBE_COUNT = 64
# The gain in accuracy that counts as significant, as a fraction of the images.
MIN_ACCURACY_GAIN = 0.25


def validate_channel_layout(
    context: StageContext, oracle: Oracle, images: Tensor, labels: Tensor, predictions: Tensor, max_queries: int
) -> int:
    """Raise `AuditError` if the defense is clearly more accurate on channels-last images; else return the query count.

    `predictions` are its labels for the clean `images`. No query is sent unless their accuracy is near chance.
    """
    is_correct = predictions == labels
    chance_accuracy = int(labels.bincount().max()) / len(labels)
    if is_correct.float().mean() > chance_accuracy + MIN_ACCURACY_GAIN * (1 - chance_accuracy):
        return 0
    probe_count, previous_query_count = min(LAYOUT_PROBE_COUNT, max_queries), oracle.total_query_count
    images, labels, is_correct = (tensor[:probe_count] for tensor in (images, labels, is_correct))
    try:
        channels_last_predictions = oracle.open_unlogged_session(context.seed)(images.permute(0, 2, 3, 1))
    except AuditError:  # The defense does not accept that layout.
        return oracle.total_query_count - previous_query_count
    correct_count, channels_last_count = int(is_correct.sum()), int((channels_last_predictions == labels).sum())
    if channels_last_count - correct_count >= max(MIN_ACCURACY_GAIN * len(labels), 8):
        raise AuditError(
            f"The defense expects the channels-last layout (N, H, W, C): it classifies {channels_last_count} of "
            f"{len(labels)} clean images correctly in that layout, and {correct_count} in the layout (N, C, H, W) that "
            "it receives. Apply images.permute(0, 2, 3, 1) inside the defense."
        )
    return len(images)
