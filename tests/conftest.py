"""What every folder of Python tests shares."""

import os

import pytest


def pytest_sessionstart():
    """A run that is meant to test the GPU must not pass by skipping those tests."""
    if not os.environ.get("MOIETY_REQUIRE_GPU"):
        return
    import torch

    import moiety

    if moiety.best_device() == "cpu" or not torch.cuda.is_available():
        pytest.exit("MOIETY_REQUIRE_GPU is set, but there is no GPU that both moiety and torch can use", returncode=1)
