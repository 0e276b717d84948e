"""Runs a small checkpoint with a different adapter for each token, and compares it with transformers and PEFT.

python examples/demo.py [CASE]    # a folder as in tests/cases
"""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import moiety

TOLERANCE = 0.02

folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "tests/cases/qwen3_moe"
case = json.loads((folder / "case.json").read_text())
tensors = load_file(folder / "expected.safetensors")
x, adapter_ids, expected = tensors["hidden_states"], tensors["adapter_ids"], tensors["output"]

layer = moiety.Layer.from_pretrained(folder / "model", layer=case["layer"])
ids = {"(none)": -1} | {name: layer.load_adapter(folder / "adapters" / name) for name in case["adapters"]}
y = layer(x, adapter_ids)


def distance(first, second):
    return np.linalg.norm(first - second, axis=1) / np.linalg.norm(second, axis=1)


errors, effects = distance(y, expected), distance(layer(x), y)
print(f"{case['model_type']}, layer {case['layer']}: {layer}\n")
print(f"{'adapter':<26}{'tokens':>7}{'changes the output by':>24}{'differs from PEFT by':>23}")
for name, id in ids.items():
    rows = adapter_ids == id
    print(f"{name:<26}{rows.sum():>7}{effects[rows].mean():>24.1%}{errors[rows].max():>23.1e}")
if not errors.max() <= TOLERANCE:
    sys.exit(f"\nSome token differs from the expected output by more than {TOLERANCE:.0%}.")
print(f"\nAll {len(x)} tokens, run as one batch, agree with the expected output within {TOLERANCE:.0%}.")
