from unittest.mock import patch

import pytest
import torch

from blackbox_audit.cache.context import StageContext
from blackbox_audit.defenses import bart
from blackbox_audit.defenses.loading import load_defense_specs, validate_dataset
from blackbox_audit.errors import AuditError
from blackbox_audit.oracle.session import Oracle
from blackbox_audit.torch_utils.images import to_float_images
from blackbox_audit.torch_utils.seeding import fork_and_seed_rng


def test_variant_configs_match_paper(build_config):
    variants = {group_count: build_config(defense=f"bart{group_count}").defense for group_count in (1, 4, 6, 7, 8, 10)}
    for group_count, variant in variants.items():
        assert (variant.name, variant.title, variant.specific_values["groups"]) == (
            f"bart{group_count}",
            f"BaRT-{group_count}",
            group_count,
        )
    assert [group_count for group_count in variants if "fmnist" in variants[group_count].reported_on] == [1, 4, 6, 8]
    assert [group_count for group_count in variants if "cifar10" in variants[group_count].reported_on] == [1, 4, 7, 10]
    assert build_config(defense="bart").defense.specific_values == variants[4].specific_values


def test_variants_share_cached_classifier(build_defense):
    bart1_defense = build_defense("bart1")
    with patch.object(bart, "train_classifier", side_effect=AssertionError("cache miss")):
        bart8_defense = build_defense("bart8")
    assert (bart1_defense.group_count, bart8_defense.group_count) == (1, 8)
    torch.testing.assert_close(bart1_defense.state_dict(), bart8_defense.state_dict(), rtol=0, atol=0)


def test_repeated_queries_are_randomized(build_defense, load_small_dataset):
    session, images = Oracle(build_defense("bart4"), 10).open_session(0), load_small_dataset("fmnist").test_images
    assert not torch.equal(session(images), session(images))


@pytest.mark.parametrize(
    ("name", "overrides", "key"),
    [("bart10", {}, "groups"), ("bart1", {"defense.training_groups": 9}, "training_groups")],
)
def test_validate_dataset_rejects_excess_groups_for_grayscale(build_config, load_small_dataset, name, overrides, key):
    defense_spec = load_defense_specs(build_config(overrides, defense=name))[0]
    validate_dataset(defense_spec, load_small_dataset("cifar10"))
    with pytest.raises(AuditError, match=rf"defense\.{key}: .*0 to 8 transform groups for grayscale"):
        validate_dataset(defense_spec, load_small_dataset("fmnist"))


def test_transform_training_images_preserves_dtype(load_small_dataset):
    images = load_small_dataset("fmnist").train_images[:200]
    results = []
    for source in (images, to_float_images(images)):
        with fork_and_seed_rng(0, images.device):
            results.append(bart.transform_training_images(StageContext(), source, max_groups=1))
    assert [result.dtype for result in results] == [torch.uint8, torch.float32]
    assert (to_float_images(results[0]) - results[1]).abs().max() < 0.51 / 255
    # Half of the images get no group, and a few transforms change no 8-bit level.
    assert 0.4 < (results[0] == images).flatten(1).all(1).float().mean() < 0.7
