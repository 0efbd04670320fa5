"""What each released format version stored must open, whole, for ever. Never regenerate these files.

Each archive holds a `run` of a tiny SPNet with a refiner (from version 2 also a decoder and the IoU loss),
stopped at step 3 of 4, its `export`, and `expected.npz`: the logits for `images`, and the loss of step 4.
"""

import shutil

import numpy as np
import pytest
from flax import nnx

import spnet_jax
from spnet_jax.snapshot import FORMAT_VERSION
from tests.support import ROOT, relative_error, rows, spnet


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_predicts_and_resumes(version, tmp_path):
    shutil.unpack_archive(ROOT / f"tests/formats/v{version}.zip", tmp_path)
    expected = np.load(tmp_path / "expected.npz")
    for folder in ("run", "export"):
        model = spnet_jax.load_model(tmp_path / folder)
        assert relative_error(nnx.jit(lambda m, x: m(x))(model, expected["images"]), expected["logits"]) < 1e-4
        assert model.classes[-1] == "wire" and model.protocol.window == 32
    spnet("train", tmp_path / "run/config.yaml", f"run_dir={tmp_path}/run")
    assert rows(tmp_path / "run", "loss")[3:] == [(4, pytest.approx(float(expected["loss"]), rel=1e-2))]
