import json
import shutil

import pytest
from helpers import NEEDS_GPU, Case, Rig


@pytest.fixture(params=["reference", "cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def backend(request):
    return request.param


@pytest.fixture(
    params=[
        "reference-numpy",
        "cpu-numpy",
        "cpu-torch",
        pytest.param("cuda-numpy", marks=NEEDS_GPU),
        pytest.param("cuda-torch", marks=NEEDS_GPU),
    ]
)
def rig(request):
    """A back end, and the kind of array that it is called with."""
    return Rig(*request.param.split("-"))


@pytest.fixture
def square_case_of_unknown_origin(tmp_path):
    """Its second adapter is on a square matrix, and does not say which version of PEFT wrote it."""
    case = Case("qwen3_moe_h_eq_i")
    case.adapters[1] = shutil.copytree(case.adapters[1], tmp_path / "adapter", copy_function=shutil.copyfile)
    file = case.adapters[1] / "adapter_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "peft_version": None}))
    return case
