import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from blackbox_audit.pipeline.targets import draw_targets


@settings(derandomize=True, deadline=None)
@given(
    indices=st.lists(st.integers(0, 299), min_size=1, unique=True),
    num_classes=st.integers(2, 50),
    seed=st.integers(0, 9),
)
def test_target_is_an_incorrect_class_independent_of_the_other_images(indices, num_classes, seed):
    labels = np.arange(300) % num_classes
    all_targets = draw_targets(np.arange(300), labels, np.arange(num_classes), seed)
    assert ((all_targets != labels) & (all_targets >= 0) & (all_targets < num_classes)).all()
    assert (
        draw_targets(np.array(indices), labels[indices], np.arange(num_classes), seed) == all_targets[indices]
    ).all()


def test_targets_are_uniform():
    target_counts = np.bincount(draw_targets(np.arange(9000), np.full(9000, 4), np.arange(10), seed=0))
    assert chisquare(np.delete(target_counts, 4)).pvalue > 0.01
