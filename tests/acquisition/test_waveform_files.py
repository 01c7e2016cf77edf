import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import dipy_cmm as cmm
from dipy_cmm.acquisition import describe, write_fsl, write_scheme
from dipy_cmm.acquisition.btensors import anisotropies
from dipy_cmm.acquisition.files.reading import read_acquisition
from dipy_cmm.acquisition.groups import baseline_labels
from dipy_cmm.acquisition.protocols import spread_directions

TIME = (np.arange(100) + 0.5) / 100
TISSUE = {"diffusivity": 2e-3, "radius2": 7, "radius3": 3}
FRAME = Rotation.from_rotvec([0.3, 0.7, -0.4]).as_matrix()
B, VECTORS = [0, 500, 1000, 1500], np.r_[np.zeros((1, 3)), spread_directions(3)]
PULSES = {"bvecs": VECTORS, "small_delta": 0.02, "big_delta": 0.03, "echo_time": 0.07}
LOBE = np.column_stack([TIME, np.sin(4 * np.pi * TIME), np.cos(2 * np.pi * TIME)])
TURNING = np.array([k * np.r_[LOBE, 0 * LOBE, -LOBE] @ FRAME for k in (0, 0.1, 0.2)])
TABLES = {
    "trains": cmm.pgse_table(B, **PULSES, rise_time=9e-4, cycles=[0, 0, 1, 2], averages=2),
    "stimulated": cmm.pgse_table(B, **PULSES, mixing_time=0.008),
    "matrices": cmm.pgse_table(
        B, **PULSES, btens=np.einsum("n,ni,nj->nij", B, VECTORS, VECTORS) + np.diag([9, 4, 1])
    ),
    "sampled": cmm.waveform_table(TURNING, 1e-4, echo_time=0.07, averages=[1, 2, 3]),
}
TABLES["mixed"] = cmm.join_tables([TABLES["trains"], TABLES["sampled"]])


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def signal(gtab):
    return cmm.CompartmentModel(gtab, only=cmm.CylinderECS()).predict(TISSUE, evecs=FRAME)


@pytest.mark.parametrize("name", TABLES)
def test_written_files_give_the_same_signals(name):
    gtab, affine = TABLES[name], np.eye(4)
    write_scheme(gtab, "a.scheme")
    write_fsl(gtab, "b", affine)
    for again in (cmm.read_scheme(file, affine=affine) for file in ("a.scheme", "b.bval")):
        np.testing.assert_allclose(signal(again), signal(gtab), atol=2e-5)
        for field in ("echo_time", "averages", "mixing_time"):
            np.testing.assert_array_equal(getattr(again, field), getattr(gtab, field))


@pytest.mark.parametrize(
    ("label", "values"), [("n_cycles", (0, 2)), ("Frequency (Hz)", (0, 50)), ("f_kHz", (0, 0.05))]
)
def test_trains_are_read_with_b_or_with_the_strength(label, values):
    expected = cmm.pgse_table(
        [900, 400], small_delta=[0.012, 0.04], big_delta=0.05, rise_time=9e-4, cycles=[0, 2]
    )
    for heading, (first, second) in (("b", expected.bvals), ("G (T/m)", expected.strength)):
        rows = f"{first},12,50,0.9,{values[0]}\n{second},40,50,0.9,{values[1]}"
        Path("a.csv").write_text(f"{heading},delta,Delta,ramp time,{label}\n{rows}")
        found = cmm.read_scheme("a.csv")
        np.testing.assert_allclose(found.bvals, expected.bvals)
        assert found.cycles.tolist() == [0, 2]
    assert "50 Hz" in describe(found)


def test_a_plateau_shows_that_delta_spans_both_ramps():
    Path("a.csv").write_text("b,delta_ms,Delta_ms,trise_ms,tp_ms\n900,12,34,0.9,10.2")
    assert cmm.read_scheme("a.csv").small_delta[0] == pytest.approx(0.0111)


def test_a_declared_sequence_suits_gaussian_models_and_asks_for_its_shape():
    write_fsl(cmm.pgse_table(B, **PULSES), "a", np.eye(4))
    Path("a.json").write_text(json.dumps({"SequenceName": "ep2d_OGSE"}))
    gtab = cmm.read_scheme("a.bval")
    fit = cmm.get_model("ball", gtab, noise="gaussian").fit(np.exp(-1e-3 * gtab.bvals))
    assert fit.diffusivity == pytest.approx(1e-3, rel=1e-4)
    with pytest.raises(cmm.InputError, match=r"shape of the gradient waveform.*--cycles"):
        signal(gtab)
    told = signal(cmm.read_scheme("a.bval", frequency=100))
    np.testing.assert_allclose(told, signal(gtab.replace(unknown_shape=None, cycles=2)))


def test_stimulated_echoes_have_an_s0_for_each_diffusion_time():
    Path("a.csv").write_text("b,delta,Delta,TE\n0,0,0,20\n900,2,30,20\n0,0,0,20\n900,2,90,20")
    Path("a.json").write_text(json.dumps({"SequenceName": "ep2d_diff_STEAM"}))
    assert baseline_labels(cmm.read_scheme("a.csv")).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        ("0,2,30,20\n900,2,30,20\n0,2,90,20\n900,2,90,20", [0, 0, 1, 1]),
        ("0,2,30,99\n900,2,30,99\n0,2,90,99\n900,2,90,99", [0, 0, 0, 0]),
        ("0,0,0,20\n900,2,30,20\n900,2,60,20\n900,2,90,20", [0, 0, 0, 0]),
    ],
    ids=["stimulated", "spin echo", "normalised"],
)
def test_a_diffusion_time_beyond_the_echo_time_shows_a_stimulated_echo(rows, labels):
    Path("a.csv").write_text(f"b,delta,Delta,TE\n{rows}")
    assert baseline_labels(cmm.read_scheme("a.csv")).tolist() == labels


@pytest.mark.parametrize("layout", ["halves", "effective halves", "one half", "whole"])
def test_a_normalised_shape_is_stretched_over_the_timing(layout):
    lobe = np.interp(np.arange(23), [0, 2, 20, 22], [0, 1, 1, 0])[:, None] * [1, 0, 0]
    files = {
        "halves": {"w_A.txt": lobe, "w_B.txt": lobe},
        "effective halves": {"w_A.txt": lobe, "w_B.txt": -lobe},
        "one half": {"w.txt": lobe},
        "whole": {"w_AB.txt": np.r_[lobe, np.zeros((7, 3)), -lobe]},
    }[layout]
    for name, points in files.items():
        np.savetxt(name, points, header=str(len(points)), comments="")
    write_scheme(cmm.pgse_table(B, **PULSES), "a.scheme")
    found = cmm.read_scheme("a.scheme", waveform=next(iter(files)), small_delta=0.022)
    trapezoids = cmm.pgse_table(found.bvals, **PULSES, rise_time=0.002)
    np.testing.assert_allclose(signal(found), signal(trapezoids), atol=1e-7)


def test_a_scanners_matrices_follow_the_converters_frame():
    vectors = np.r_[np.zeros((1, 3)), spread_directions(8)]
    q = np.sqrt(1000) * vectors + [0, 0, 4]
    matrices = q[:, :, None] * q[:, None] + np.diag([3, 0, 0])
    fields = {
        "PVM_DwGradDur": 3,
        "PVM_DwGradSep": 20,
        "PVM_DwEffBval": np.trace(matrices, axis1=1, axis2=2),
        "PVM_DwGradVec": vectors,
        "PVM_DwBMat": matrices,
    }
    lines = [
        f"##${k}=( {np.size(v)} )\n{' '.join(map(str, np.ravel(v)))}" for k, v in fields.items()
    ]
    Path("method").write_text("\n".join(["##JCAMPDX=4.24", *lines, "##END="]))
    np.testing.assert_allclose(cmm.read_scheme("method").btens, matrices)
    turn = FRAME * [1, -1, 1]
    for written in (vectors, q / np.linalg.norm(q, axis=1, keepdims=True)):
        np.savetxt("a.bval", [[0] + [1000] * 8])
        np.savetxt("a.bvec", (written @ turn).T)
        found = cmm.read_scheme("a.bval", sidecar="method")
        np.testing.assert_allclose(found.btens, turn.T @ matrices @ turn, atol=3)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("2 0.01 0.1 0 0", "line 2: found 5 values"),
        ("1 0.01 0 0 0\n2 0.01 0.1 0 0 0.1 0 0", "line 3: the waveform forms no echo"),
        ("2 10 0.1 0 0 -0.1 0 0", "Give dt in seconds"),
        ("2 0.01 300 0 0 -300 0 0", "mT/m"),
    ],
)
def test_slips_in_a_waveform_scheme_are_named(rows, message):
    Path("a.scheme").write_text(f"VERSION: GRADIENT_WAVEFORM\n{rows}")
    with pytest.raises(cmm.InputError, match=message):
        cmm.read_scheme("a.scheme")


@pytest.mark.parametrize(
    ("name", "anisotropy"),
    [("OGSE_0Hz", 1), ("OGSE_54Hz", 1), ("b-tensor_LTE", 1), ("b-tensor_STE", 0)],
)
def test_real_camino_waveforms(shared_data, name, anisotropy):
    gtab = cmm.read_scheme(shared_data / f"camino_waveform_schemes/invivo_{name}.scheme")
    assert gtab.bvals.max() == pytest.approx(2000, abs=3)
    assert len(gtab.shapes[0]) == 1
    np.testing.assert_allclose(anisotropies(gtab.filled("btens")[1:]), anisotropy, atol=0.03)


@pytest.mark.parametrize(("number", "anisotropy"), [(1, -0.5), (2, 1), (3, 1)])
def test_real_motion_compensated_halves_make_the_whole(shared_data, number, anisotropy):
    write_scheme(cmm.pgse_table(B, **PULSES), "a.scheme")
    stem = shared_data / f"cardiac_m2_waveforms/FWF_CUSTOM00{number}"
    timing = {"small_delta": 0.04344, "big_delta": 0.05212}
    halves, whole = (
        cmm.read_scheme("a.scheme", waveform=f"{stem}_{end}.txt", **timing) for end in ("A", "AB")
    )
    np.testing.assert_allclose(signal(halves), signal(whole), atol=5e-4)
    np.testing.assert_allclose(anisotropies(whole.filled("btens")[1:]), anisotropy, atol=0.02)


@pytest.mark.parametrize(
    ("line", "field"),
    [
        ("PVM_DiffPrepMode=DoubleSpinEcho", "unknown_shape"),
        ("PVM_DwDgSwitch=<BipolarDw>", "unknown_shape"),
        ("PVM_DiffPrepMode=StimulatedEcho", "mixing_time"),
    ],
)
def test_a_vendors_file_declares_its_sequence(line, field):
    Path("a.bval").write_text("0 1000")
    Path("a.method").write_text(f"##JCAMPDX=4\n##$PVM_DwGradDur=3\n##$PVM_DwGradSep=20\n##${line}")
    assert getattr(cmm.read_scheme("a.bval"), field).all()


def table_with(header, cells):
    """Two rows of pulses, and then two of a longer gradient."""
    rows = ["0,10,30,90", "900,10,30,90", "0,40,46,90", "500,40,46,90"]
    lines = [f"{row},{cell}" for row, cell in zip(rows, np.repeat(cells, 2), strict=True)]
    Path("t.csv").write_text("\n".join([f"b,delta,Delta,TE,{header}", *lines]))
    return "t.csv"


@pytest.mark.parametrize("blank", ["", "-", "n/a", "NaN"])
@pytest.mark.parametrize(("header", "value"), [("Ncyc", "2"), ("f_osc", "50"), ("freq", "50 Hz")])
def test_pulses_may_leave_their_cycles_blank(header, value, blank):
    assert cmm.read_scheme(table_with(header, [blank, value])).cycles.tolist() == [0, 0, 2, 2]


def test_a_column_of_sequences_asks_for_the_shape_until_it_is_given():
    path = table_with("Sequence", ["PGSE", "OGSE"])
    with pytest.raises(cmm.InputError, match="measurement 4 is no pair of plain pulses"):
        cmm.BallSphereModel(cmm.read_scheme(path))
    assert not cmm.read_scheme(path, cycles=[0, 0, 2, 2]).lacks_shape.any()
    for name, lacks in (("tcos", False), ("OGSE", False), ("sine", True)):
        path = table_with("shape,cycles", ["pgse,0", f"{name},2"])
        assert cmm.read_scheme(path).lacks_shape.tolist() == [False, False, False, lacks]


def test_a_column_of_sequences_tells_stimulated_echoes_from_spin_echoes():
    gtab = cmm.read_scheme(table_with("sequence", ["STEAM", "PGSE"]))
    np.testing.assert_allclose(gtab.mixing_time, [0.02, 0.02, 0, 0])


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("Oscillation frequency (Hz)", "50"),
        ("f_OGSE", "50"),
        ("Frequency (1/s)", "50"),
        ("No. of cycles", "2"),
        ("OGSE cycles", "2"),
    ],
)
def test_a_train_is_read_under_its_usual_headings(header, value):
    assert cmm.read_scheme(table_with(header, ["0", value])).cycles.tolist() == [0, 0, 2, 2]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("N", ["0", "2"]),
        ("lobes", ["1", "5"]),
        ("is_ogse", ["FALSE", "TRUE"]),
        ("series", ["0Hz", "50Hz"]),
        ("sequence", ["M0", "M2"]),
        ("sequence", ["monopolar", "motion compensated"]),
        ("sequence", ["SDE", "DDE"]),
        ("shape,cycles", ["square,0", "square,2"]),
    ],
)
def test_no_other_sequence_passes_for_pulses(header, cells):
    assert cmm.read_scheme(table_with(header, cells)).lacks_shape.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("Larmor frequency", ["400", "400"]),
        ("N", ["4", "6"]),
        ("method", ["echo planar"] * 2),
        ("name", ["M2_short.nii", "M2_long.nii"]),
        ("type", ["spherical mean"] * 2),
    ],
)
def test_other_columns_declare_nothing(header, cells):
    assert not cmm.read_scheme(table_with(header, cells)).lacks_shape.any()


@pytest.mark.parametrize("option", [{"cycles": 2}, {"frequency": 50}, {"waveform": "lobe.txt"}])
def test_one_shape_for_a_table_spares_the_rows_that_it_names_as_pulses(option):
    np.savetxt("lobe.txt", np.sin(np.pi * TIME))
    gtab = cmm.read_scheme(table_with("sequence", ["PGSE", "OGSE"]), **option)
    assert not gtab.lacks_shape.any()
    assert ((gtab.filled("cycles") > 0) | gtab.is_sampled)[[1, 3]].tolist() == [False, True]


def test_a_row_that_is_named_as_pulses_is_no_train():
    gtab = cmm.read_scheme(table_with("sequence,frequency", ["PGSE,9.4", "OGSE,50"]))
    assert gtab.cycles.tolist() == [0, 0, 2, 2]
    with pytest.raises(cmm.InputError, match="line 2: PGSE has cycles = 1"):
        cmm.read_scheme(table_with("sequence,cycles", ["PGSE,1", "OGSE,3"]))


@pytest.mark.parametrize(("hertz", "doubts"), [(52, 0), (37.5, 0), (17, 1), (3, 1)])
def test_a_frequency_that_does_not_fit_the_train_is_doubted(hertz, doubts):
    path = Path(table_with("frequency", ["0", str(hertz)]))
    assert len(read_acquisition([path], {}, sidecars=[])[1].doubts) == doubts


@pytest.mark.parametrize(
    ("header", "cells", "shapes"),
    [
        ("b_delta", ["1", "0"], [1, 0]),
        ("encoding", ["LTE", "STE"], [1, 0]),
        ("b-tensor shape", ["planar", "spherical"], [-0.5, 0]),
    ],
)
def test_direction_averaged_data_may_have_several_encodings(header, cells, shapes):
    gtab = cmm.read_scheme(table_with(header, cells))
    np.testing.assert_allclose(anisotropies(gtab.btens[[1, 3]]), shapes, atol=1e-9)
    with pytest.raises(cmm.InputError, match="a file for each shape of b-tensor"):
        cmm.BallSphereModel(gtab)


def test_ste_alone_is_ambiguous():
    with pytest.raises(cmm.InputError, match="line 4: STE could be"):
        cmm.read_scheme(table_with("sequence", ["SE", "STE"]))
    gtab = cmm.read_scheme(table_with("sequence,TM", ["SE,0", "STE,5"]))
    assert gtab.is_linear.all()


def test_a_summary_of_many_timings_keeps_trains_apart_from_pulses():
    times = np.linspace(0.04, 0.2, 20)
    gtab = cmm.pgse_table([900] * 20, small_delta=0.03, big_delta=times, cycles=[0, 2] * 10)
    kinds = [line.split()[0] for line in describe(gtab).splitlines()[2:]]
    assert kinds == ["pulses", "pulses", "oscillating", "oscillating"]


def test_a_ramp_may_be_in_microseconds_beside_milliseconds():
    gtab = cmm.read_scheme(table_with("ramp", ["800", "800"]))
    np.testing.assert_allclose([gtab.rise_time[1], gtab.small_delta[1]], [8e-4, 0.01])


@pytest.mark.parametrize(("cycles", "doubts"), [(2, 0), (4, 1)])
def test_cycles_that_contradict_the_frequency_are_doubted(cycles, doubts):
    path = Path(table_with("cycles,frequency", ["0,0", f"{cycles},52"]))
    assert len(read_acquisition([path], {}, sidecars=[])[1].doubts) == doubts


@pytest.mark.parametrize("none", [None, "None"])
def test_one_of_the_joined_images_may_have_a_waveform(none):
    for name in ("shaped", "plain"):
        data = np.broadcast_to(np.exp(-1e-3 * np.array(B)), (2, 2, 2, 4)) * 900
        nib.save(nib.Nifti1Image(data, np.eye(4)), f"{name}.nii")
        write_fsl(cmm.pgse_table(B, **PULSES), name, np.eye(4))
    np.savetxt("lobe.txt", np.sin(np.pi * TIME))
    gtab = cmm.read_scan("shaped.nii", "plain.nii", waveform=["lobe.txt", none]).gtab
    assert gtab.is_sampled.tolist() == [False, True, True, True] + [False] * 4
    assert not gtab.lacks_shape.any()


def test_a_series_of_one_diffusion_time_beyond_its_echo_is_stimulated_too():
    Path("a.csv").write_text("b,delta,Delta,TE\n0,2,90,20\n900,2,90,20")
    np.testing.assert_allclose(cmm.read_scheme("a.csv").mixing_time, 0.088)


def test_only_sampled_waveforms_are_numbered():
    assert "waveform 1" in describe(TABLES["mixed"])


def test_each_shape_of_b_tensor_takes_its_own_file():
    Path("t.csv").write_text("x,y,z,b,b_delta\n0,0,0,0,1\n1,0,0,800,1\n0,1,0,800,-0.5")
    turn = 2 * np.pi * np.linspace(0, 1, 41)
    for name in ("line_A.txt", "line_B.txt"):
        np.savetxt(name, np.sin(turn / 2))
    np.savetxt("plane.txt", np.column_stack([0 * turn, np.sin(turn), np.cos(turn) * 3**0.5]))
    timing = {"small_delta": 0.03, "big_delta": 0.04}
    gtab = cmm.read_scheme("t.csv", waveform=["line_A.txt", "line_B.txt", "plane.txt"], **timing)
    assert [waveform.turns for waveform in gtab.waveforms[1:]] == [False, True]
    assert not gtab.lacks_shape.any()
    np.savetxt("other.txt", np.ones(9))
    with pytest.raises(cmm.InputError, match="both suit measurement 2"):
        cmm.read_scheme("t.csv", waveform=["line_A.txt", "other.txt"], **timing)
