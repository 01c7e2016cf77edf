import numpy as np

import dipy_cmm as cmm
from dipy_cmm.simulation.scoring import error_table


def test_a_fixed_value_is_not_scored_against_an_interval():
    gtab = cmm.pgse_table([0, 300, 800, 1500, 2500])
    model = cmm.BallBallModel(gtab, fixed={"ec_diffusivity": 2e-3})
    tissue = {"ic_fraction": 0.5, "ic_diffusivity": 4e-4, "ec_diffusivity": 2e-3}
    truth = {name: np.full(2, value, np.float32) for name, value in tissue.items()}
    fit = model.fit(model.predict(truth))
    names = [row[0] for row in error_table(fit, truth | {"evecs": np.full((2, 3, 3), np.nan)})[1]]
    assert names == ["ic_fraction", "ic_diffusivity"]
