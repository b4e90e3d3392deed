"""The adaptive adversary: Algorithm 1 of Mahmood et al. (2021), after Papernot et al. (2017)."""

from torch import Tensor

from blackbox_audit.adversaries.base import MIN_IMAGE_COUNT, SurrogateTrainingResult
from blackbox_audit.adversaries.jacobian import augment_with_jacobian
from blackbox_audit.adversaries.synthetic import build_surrogates
from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.adversary import AdaptiveConfig, count_queries_per_image
from blackbox_audit.oracle.session import Oracle
from blackbox_audit.torch_utils.images import to_float_images
from blackbox_audit.torch_utils.inference import predict_in_batches

_FIDELITY_SAMPLE_SIZE = 500


def train_surrogates(
    context: StageContext, config: AdaptiveConfig, images: Tensor, oracle: Oracle, budget: int | None
) -> SurrogateTrainingResult:
    # Importing Lightning takes seconds, and a cached run does not need it.
    from blackbox_audit.adversaries.datamodule import OracleLabeledDataModule
    from blackbox_audit.training.trainer import train_model

    image_count, round_count = fit_to_budget(len(images), config.rounds, config.relabel, budget)
    (model,) = build_surrogates(config, images.shape[1:], oracle.num_classes)
    data_module = OracleLabeledDataModule(context, oracle.open_session(context.seed, budget), config.recipe)

    new_images = to_float_images(images[:image_count])
    for round_number in range(1, round_count + 1):
        data_module.label_and_append(new_images, config.relabel)
        train_model(context, model, data_module, f"round {round_number}")
        with context.autocast():
            sample_slice = slice(None, None, len(data_module.images) // _FIDELITY_SAMPLE_SIZE + 1)
            predictions = predict_in_batches(model, data_module.images[sample_slice]).argmax(1)
            match_mask = predictions == data_module.labels[sample_slice]
            context.log({"round": round_number, "training_fidelity": match_mask.float().mean().item()})
            if round_number < round_count:
                step = config.jacobian_sign * config.jacobian_step
                new_images = augment_with_jacobian(
                    model, data_module.images, data_module.labels, step, config.clip_new_images
                )
    return {"state_dicts": [model.state_dict()], "attacker_image_count": image_count, "rounds": data_module.rounds}


def fit_to_budget(image_count: int, round_count: int, relabel: bool, budget: int | None) -> tuple[int, int]:
    """Return the image and round counts whose queries fit `budget` even if no image is rejected.

    `image_count` is reduced first, down to MIN_IMAGE_COUNT, and then `round_count`.
    """
    if budget is None:
        return image_count, round_count
    for candidate_rounds in range(round_count, 1, -1):
        max_image_count = budget // count_queries_per_image(candidate_rounds, relabel)
        if max_image_count >= min(image_count, MIN_IMAGE_COUNT):
            return min(image_count, max_image_count), candidate_rounds
    return min(image_count, budget), 1
