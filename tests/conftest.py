"""What every folder of Python tests shares."""

import atexit
import gc
import os

import pytest

# torch, transformers and the engines make millions of objects that live as long as the process. By default the garbage
# collector would spend over a tenth of the tests' time on walking them.
gc.set_threshold(20_000)


def pytest_collection_finish():
    gc.freeze()
    atexit.register(gc.unfreeze)  # or extension modules report their objects as leaked


def pytest_sessionstart():
    """A run that is meant to test the GPU must not pass by skipping those tests."""
    if not os.environ.get("MOIETY_REQUIRE_GPU"):
        return
    import torch

    import moiety

    if moiety.best_device() == "cpu" or not torch.cuda.is_available():
        pytest.exit("MOIETY_REQUIRE_GPU is set, but there is no GPU that both moiety and torch can use", returncode=1)
