"""Audit a pretrained ImageNet classifier on your own photographs, with another pretrained network as the surrogate.

    python examples/imagenet_model.py DIRECTORY

timm downloads both networks. The photographs need no labels: the model's clean predictions serve as labels.
"""

import argparse
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from blackbox_audit import audit

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp"}
ATTACKER_IMAGE_COUNT = 32


class Photographs(Dataset):
    """Yields 224x224 images in [0, 1]. Normalization belongs in the model, because eps applies to pixels."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.transform = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        with Image.open(self.paths[index]) as image:
            return self.transform(ImageOps.exif_transpose(image).convert("RGB"))


def load_classifier(name: str) -> nn.Module:
    network = timm.create_model(name, pretrained=True)
    normalize = transforms.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    return nn.Sequential(normalize, network).eval()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="searched recursively for photographs")
    directory = parser.parse_args().directory
    paths = sorted(path for path in directory.rglob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if len(paths) < ATTACKER_IMAGE_COUNT + 2:
        parser.error(f"expected at least {ATTACKER_IMAGE_COUNT + 2} photographs in {directory}, found {len(paths)}")

    model = load_classifier("resnet18.a1_in1k")
    # The attacker needs few images, since a surrogate with the model's 1,000 classes is not fine-tuned at this size.
    attacker_images = Photographs(paths[:ATTACKER_IMAGE_COUNT])
    test_loader = DataLoader(Photographs(paths[ATTACKER_IMAGE_COUNT:]), batch_size=16)
    with torch.no_grad():
        test_labels = torch.cat([model(images).argmax(1) for images in test_loader])

    result = audit(
        model,
        attacker_images,
        test_loader,
        test_labels,
        eps="8/255",
        surrogates="resnet50.a1_in1k",
        num_classes=1000,
        name="ResNet-18",
    )
    print(result)
    print(result.save("outputs/resnet18"))
