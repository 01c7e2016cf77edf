import os
import signal
import threading
import time

import numpy as np
import pytest

import dipy_cmm as cmm
from dipy_cmm.models.tissue import draw_tissue
from dipy_cmm.simulation import add_rician_noise

distributed = pytest.importorskip("distributed")


@pytest.mark.skipif(os.name == "nt", reason="sends a POSIX signal")
def test_a_cluster_gives_the_local_maps_even_if_a_worker_dies():
    model = cmm.CylinderPancakeModel(cmm.heart_protocol())
    params, evecs = draw_tissue(model, 3000, seed=0)
    data = add_rician_noise(model.predict(params, evecs=evecs), 0.02, seed=0)
    model = model.with_options(fixed={"ec_diffusivity": params["ec_diffusivity"]})
    local = model.fit(data)
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **settings) as cluster,
        distributed.Client(cluster) as client,
    ):
        healthy = model.fit(data, scheduler=cluster.scheduler_address)
        victim, pid = next(iter(client.run(os.getpid).items()))

        def progress():
            return client.run(
                lambda dask_worker: dask_worker.state.executed_count, workers=[victim]
            )[victim]

        before = progress()

        def kill_once_it_has_worked():
            while progress() < before + 2:
                time.sleep(0.01)
            os.kill(pid, signal.SIGKILL)

        killer = threading.Thread(target=kill_once_it_has_worked, daemon=True)
        killer.start()
        wounded = model.fit(data, scheduler=client, chunk_size=50)
        assert not killer.is_alive()
    for name, values in local.maps.items():
        np.testing.assert_array_equal(healthy.maps[name], values, err_msg=name)
        np.testing.assert_array_equal(wounded.maps[name], values, err_msg=name)
