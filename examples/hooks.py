"""Two hooks: one finds each token's largest pre-activation, and one silences an expert."""

from pathlib import Path

import numpy as np

import moiety

MODEL = Path(__file__).parents[1] / "tests/cases/qwen3_moe/model"
SILENCED = 3


def report_peaks(call: moiety.HookCall) -> None:
    print("largest pre-activations:", np.abs(call.values).max(axis=(1, 2)).round(2))


def silence(call: moiety.HookCall) -> None:
    if not call.shared:
        call.values[call.batch["expert_ids"] == SILENCED] = 0


x = np.random.default_rng(0).standard_normal((8, 64), dtype=np.float32)
hooked = moiety.Layer.from_pretrained(MODEL, layer=1, device="cpu", after_gate_up=report_peaks, after_down=silence)
y = hooked(x)

# The same result without hooks: replay the routing with that expert skipped.
plain = moiety.Layer.from_pretrained(MODEL, layer=1, device="cpu")
routing = plain.route(x)
print((routing.ids == SILENCED).sum(), "tokens use expert", SILENCED)
routing.ids[routing.ids == SILENCED] = -1
np.testing.assert_allclose(y, plain(x, replay=routing), atol=1e-2)
