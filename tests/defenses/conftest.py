import pytest
import torch


@pytest.fixture(autouse=True)
def seed_global_rng():
    torch.manual_seed(0)
