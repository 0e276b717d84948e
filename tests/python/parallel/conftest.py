"""Worlds of processes. Each serves all the tests of a file."""

import pytest
from helpers import NEEDS_GPU
from ranks import World


@pytest.fixture(scope="module")
def worlds():
    made = {}
    yield lambda *kind: made.setdefault(kind, World(*kind))
    assert not any(code != 0 for world in made.values() for code in world.close())


def fixture_of_worlds(name, sizes, *on_gpu):
    kinds = [pytest.param((size, "gloo", "cpu"), id=f"gloo{size}") for size in sizes]
    kinds += [pytest.param((*kind, "cuda:0"), id=f"gpu-{kind[1]}{kind[0]}", marks=NEEDS_GPU) for kind in on_gpu]
    return pytest.fixture(lambda request, worlds: worlds(*request.param), params=kinds, name=name)


_me = fixture_of_worlds("me", [2, 3, 4], (2, "nccl"), (3, "gloo"), (4, "nccl"))
_of_two = fixture_of_worlds("of_two", [2], (2, "nccl"))
_of_four = fixture_of_worlds("of_four", [4], (4, "nccl"))
_of_both_sizes = fixture_of_worlds("of_two_or_four", [2, 4], (2, "nccl"), (2, "gloo"), (4, "nccl"))
_of_two_gpus = fixture_of_worlds("of_two_gpus", [], (2, "nccl"))
