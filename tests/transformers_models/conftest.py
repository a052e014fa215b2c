import pytest
import torch

import ortops.torch


@pytest.fixture(autouse=True)
def _registered_and_seeded():
    ortops.torch.register_with_transformers()
    torch.manual_seed(0)
