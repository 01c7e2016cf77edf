"""Run the tutorials' code blocks as they are printed, and check what their text claims."""

import re
import shlex
import sys
from importlib.metadata import entry_points
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pytest

from dipy_cmm._support.images import load_map

DOC = Path(__file__).parents[1] / "doc"


@pytest.fixture
def follow(monkeypatch, tmp_path):
    """Run a tutorial in an empty folder, and return the names that its Python defines."""
    monkeypatch.chdir(tmp_path)
    mpl.use("agg")
    commands = entry_points(group="console_scripts")

    def follow(name):
        text, names = (DOC / name).read_text(encoding="utf-8"), {}
        for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S):
            if language == "python":
                exec(block, names)
                continue
            for line in block.replace("\\\n", "").splitlines():
                monkeypatch.setattr(sys, "argv", shlex.split(line))
                commands[sys.argv[0]].load()()
        names["plt"].close("all")
        for mentioned in re.findall(r"`(\w+/[\w/]+\.[\w.]+)`", text):
            assert Path(mentioned).is_file(), mentioned
        return names

    return follow


def test_heart(follow):
    names = follow("tutorial_heart.md")
    fit, angles = names["fit"], names["angles"]
    assert np.nanmedian(fit.ic_fraction) == pytest.approx(0.6, abs=0.03)
    assert np.nanmedian(fit.ic_radius) == pytest.approx(7, abs=0.3)
    assert 0.005 < fit.at_bound["ec_diffusivity"][fit.fitted].mean() < 0.1
    assert np.nanmedian(abs(angles.helix - load_map("scan/truth/helix.nii.gz")[0])) < 2
    assert set(np.unique(names["segments"])) == set(range(18))
    assert Path("heart.png").stat().st_size > 20_000


def test_tumour(follow):
    names = follow("tutorial_tumour.md")
    regions = load_map("scan/truth/regions.nii.gz")[0]
    for region, model in enumerate(["ball-sphere", "zeppelin-sphere", "zeppelin", "ball"], 1):
        assert (
            np.mean(names["selection"].best[regions == region] == names["names"].index(model)) > 0.9
        )
    assert names["radius"] == pytest.approx(7, rel=0.08)
    assert names["fit"].undetermined["ic_radius"][regions > 2].mean() > 0.9
    assert Path("tumour.png").stat().st_size > 20_000
