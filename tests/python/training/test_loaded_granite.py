"""The published granite model, cut to its first layers, learns in int4."""

import json
import re
from pathlib import Path

import peft
import torch
import transformers
from loaded_models import DEVICES, EXPERTS, load, with_new
from safetensors import safe_open
from safetensors.torch import save_file
from test_transformers import TEXT, checkpoint  # noqa: F401
from trainees import loss_curve

LAYERS = 2


def cut(source, folder, tokens):
    """It also keeps only these tokens, since the head would take most of the time."""
    tensors = {}
    for file in Path(source).glob("model*.safetensors"):
        with safe_open(file, "pt") as opened:
            kept = (it for it in opened.keys() if int([*re.findall(r"layers\.(\d+)", it), 0][0]) < LAYERS)  # noqa: SIM118
            tensors |= {name: opened.get_tensor(name) for name in kept}
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][tokens]
    save_file(tensors, folder / "model.safetensors")
    config = json.loads(Path(source, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": LAYERS, "vocab_size": len(tokens)}))


@DEVICES
def test_it_learns_in_int4(checkpoint, device, tmp_path):  # noqa: F811
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint)(TEXT, return_tensors="pt").input_ids
    tokens, ids = ids.unique(return_inverse=True)
    cut(checkpoint, tmp_path, tokens)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=EXPERTS)
    model = with_new(load(tmp_path, device, dtype="bfloat16", quantize="int4"), red=config).train()
    ids = ids.to(device)
    losses = loss_curve(model, ids, torch.optim.Adam(model.parameters(), 0.003, fused=True), 12).tolist()
    assert losses[-1] < 0.25 * losses[0]
    with model.disable_adapter():
        assert model(ids, labels=ids).loss == losses[0]
