"""PGD on image counts, image sizes and models that the attacks were not tuned for."""

from torch import Tensor, nn
from torchvision.models import resnet18

from benchmarks.attack_benchmark import METRIC_NAMES, AttackBenchmark
from benchmarks.cases import load_grayscale_case, tint_images
from benchmarks.libraries import CLASS_COUNT, AttackConfig
from benchmarks.networks import predict_labels
from benchmarks.options import Options
from benchmarks.table import Table
from benchmarks.trials import Implementation
from blackbox_audit.models.synthetic import SyntheticCNN
from blackbox_audit.torch_utils.seeding import fork_and_seed_rng


def run_section(options: Options) -> None:
    case = load_grayscale_case(options)
    trained_model, steps = case.load_synthetic_model(), options.select_size(10, quick_size=2)
    with fork_and_seed_rng(0, options.device):
        resnet = resnet18(num_classes=CLASS_COUNT).to(options.device).eval()
        rgb_model = SyntheticCNN((3, 64, 64), CLASS_COUNT).to(options.device).eval()
    caption = "Untargeted. The RGB cases have untrained weights and tinted images, labeled by the model."
    table = Table("PGD on other inputs", caption, options.baselines, METRIC_NAMES)

    def add_row(model_name: str, model: nn.Module, images: Tensor, steps: int) -> Implementation:
        case_name = f"{model_name}, {len(images):,} of {'x'.join(map(str, images.shape[1:]))}, {steps} steps"
        attack, labels = AttackConfig("pgd", steps, case.eps), predict_labels(model, images)
        return AttackBenchmark(attack, model, images, labels, options).add_table_row(table, case_name)

    for image_count in 1, 16:
        add_row("Table A3", trained_model, case.get_test_set(image_count)[0], steps)
    rgb_image_count = options.select_size(64, quick_size=4, cuda_size=1024)
    for model_name, model, image_count, image_size in (
        ("ResNet-18", resnet, 1, 32),
        ("ResNet-18", resnet, 4 * rgb_image_count, 32),
        ("ResNet-18", resnet, rgb_image_count, 64),
        ("Table A3", rgb_model, rgb_image_count, 64),
    ):
        add_row(model_name, model, tint_images(case.get_test_set(image_count)[0], image_size), steps)

    base_image_count = options.select_size(1000, quick_size=48, cuda_size=8192)
    base_run, scaled_run = (
        add_row("Table A3", trained_model, case.get_test_set(image_count)[0], options.select_size(2, quick_size=1))
        for image_count in (base_image_count, 10 * base_image_count)
    )
    base_megabytes, scaled_megabytes = (
        run.peak_megabytes - run.result.nbytes / 2**20 for run in (base_run, scaled_run)
    )
    print(
        f"\nWith ten times the images our time grows {scaled_run.median_seconds / base_run.median_seconds:.1f}x, and "
        f"our memory excluding inputs and outputs from {base_megabytes:.0f} to {scaled_megabytes:.0f} MB."
    )
