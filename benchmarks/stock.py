"""PGD on unmodified torchvision models, at ImageNet's resolution."""

from dataclasses import replace
from functools import partial

from torch.optim.swa_utils import update_bn
from torchvision.models import mobilenet_v2, resnet18

from benchmarks.attack_benchmark import METRIC_NAMES, AttackBenchmark
from benchmarks.cases import load_grayscale_case, tint_images
from benchmarks.libraries import CLASS_COUNT, AttackConfig
from benchmarks.networks import predict_labels
from benchmarks.options import Options
from benchmarks.table import Table

MODEL_BUILDERS = {"ResNet-18": resnet18, "MobileNetV2": mobilenet_v2}
# Random weights give chaotic gradients, so the models are trained briefly, at a lower resolution.
TRAINING_IMAGE_SIZE = 64
EPS = 1 / 255  # Small, so that the success rate does not saturate and can show a weaker attack.


def run_section(options: Options) -> None:
    image_count = options.image_count or options.select_size(32, quick_size=8, cuda_size=256)
    image_size, steps = options.select_size(224, quick_size=64), options.select_size(10, quick_size=2)
    case = load_grayscale_case(options)
    train_count = options.select_size(2048, quick_size=128)
    training_dataset = replace(
        case.dataset,
        train_images=tint_images(case.dataset.train_images[:train_count], TRAINING_IMAGE_SIZE),
        train_labels=case.dataset.train_labels[:train_count],
    )
    images = tint_images(case.get_test_set(image_count)[0], image_size)

    caption = (
        f"{image_count:,} tinted images of 3x{image_size}x{image_size}, labeled by the model. "
        f"Untargeted, {steps} steps, eps {255 * EPS:g}/255."
    )
    table = Table("PGD on stock models", caption, options.baselines, METRIC_NAMES)
    for model_name, build_model in MODEL_BUILDERS.items():
        model = replace(case, dataset=training_dataset).load_trained_model(
            build_model.__name__, partial(build_model, num_classes=CLASS_COUNT), learning_rate=1e-3, epochs=1
        )
        update_bn(images.split(16), model)  # The BatchNorm statistics depend on the resolution.
        attack = AttackConfig("pgd", steps, EPS)
        AttackBenchmark(attack, model, images, predict_labels(model, images), options).add_table_row(table, model_name)
