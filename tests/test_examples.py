import runpy

import jax
import numpy as np
import pytest

import spnet_jax
from tests.support import ROOT, photo, rows


@pytest.mark.parametrize("name", ["spm_in_nnx", "spm_in_linen", "shard_map_loop", "refine_logits"])
def test_examples_learn(name):
    results = runpy.run_path(f"{ROOT}/examples/{name}.py")
    assert results["losses"][-1] < 0.5 * results["losses"][0]
    if name == "spm_in_linen":
        statistics = jax.tree.leaves(results["variables"]["batch_stats"])
        assert results["accuracy"] > 0.85 and all(np.ptp(x) > 0 for x in statistics) and len(statistics) == 4


def test_own_backbone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = runpy.run_path(f"{ROOT}/examples/own_backbone.py")
    assert rows("runs/own", "loss")[-1][1] < rows("runs/own", "loss")[0][1]
    assert (results["trained"].backbone.first.kernel[...] != results["model"].backbone.first.kernel[...]).any()
    assert spnet_jax.Predictor(results["trained"])(photo()).shape == (24, 32)
    with pytest.raises(spnet_jax.UserError, match="model=model"):
        spnet_jax.load_model("runs/own")
