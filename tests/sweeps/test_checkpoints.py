"""Released checkpoints resume, and fingerprints do not depend on Python names."""

import dataclasses
import json
import shutil
import sys

import jax
import numpy as np
import pandas as pd
import pytest

import jaxfqe as fqe
from jaxfqe.io.schema import define_schema, get_field_names
from jaxfqe.sweeps import fingerprint_schema, fingerprints
from jaxfqe.sweeps.fingerprints import compute_fingerprint
from jaxfqe.sweeps.simulation import SimulationConfig
from tests.sweeps import studies
from tests.sweeps.saved import samples

RELEASED_FINGERPRINTS = json.loads((samples.DIRECTORY / "fingerprints-v1.json").read_text())
requires_same_bytecode = pytest.mark.skipif(
    sys.version_info[:2] != samples.BYTECODE_VERSION, reason="bytecode differs between versions"
)


@pytest.fixture
def simulated(monkeypatch):
    """A list with the `num_episodes` and the index of each dataset that has been run eagerly."""
    calls, simulate_dataset = [], SimulationConfig.simulate_dataset

    def record_call(config, dataset_index):
        calls.append((config.num_episodes, dataset_index))
        return simulate_dataset(config, dataset_index)

    monkeypatch.setattr(SimulationConfig, "simulate_dataset", record_call)
    return calls


def copy_fixture(name, tmp_path, version=1):
    return shutil.copytree(samples.DIRECTORY / f"{name}-v{version}", tmp_path / name)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_recorded_table(result, directory):
    expected = pd.read_csv(directory / "table.csv")
    pd.testing.assert_frame_equal(result.to_frame(), expected, rtol=1e-4, atol=1e-6)


def assert_same_datasets(actual, expected):
    actual, expected = actual.datasets(), expected.datasets()
    expected.loc[actual.version == "0.1.0", "num_events"] = np.nan  # which it did not measure
    actual, expected = (frame.drop(columns="version") for frame in (actual, expected))
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.quick
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "name", ["finished", "env-policy", pytest.param("user-function", marks=requires_same_bytecode)]
)
def test_a_finished_sweep_resumes_without_recomputing(name, version, tmp_path, simulated):
    directory = copy_fixture(name, tmp_path, version)
    files = read_files(directory)
    result = samples.run_sweep(name, directory)
    assert simulated == [] and read_files(directory) == files
    assert_recorded_table(result, directory)
    assert result.versions == ({1: "0.1.0", 2: "0.2.0.dev0"}[version],) and not result.warnings


def test_a_partial_version_1_sweep_runs_the_missing_cells_and_reports_the_mix(tmp_path, simulated):
    directory = copy_fixture("partial", tmp_path)
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"jaxfqe 0.1.0 and {fqe.__version__}") as caught:
            result = samples.run_sweep("partial", directory)
        assert len(simulated) == 2 * 4
    assert caught[0].filename == samples.__file__
    assert_recorded_table(result, directory)
    assert sorted(result.timings().version) == ["0.1.0"] * 2 + [fqe.__version__] * 2
    fqe.save(tmp_path / "sweep.fqe", result)
    loaded = fqe.load(tmp_path / "sweep.fqe")
    pd.testing.assert_frame_equal(loaded.datasets(), result.datasets(), check_exact=True)
    assert loaded.warnings == (str(caught[0].message),)
    assert loaded.warnings[0] in repr(loaded) and "mixes datasets" in loaded._repr_html_()


def test_a_version_1_grid_grows(tmp_path, simulated):
    directory = copy_fixture("finished", tmp_path)
    problem = samples.make_table_settings()["problems"]["corridor"]
    problem = dataclasses.replace(problem, models=problem.models | {"new": fqe.LoggedReturn()})
    settings = {"problems": {"corridor": problem}, "num_episodes": [40], "num_datasets": 5}
    with pytest.warns(UserWarning, match="mixes datasets"):
        result = samples.run_sweep("finished", directory, **settings)
    assert [index for _, index in simulated] == [4, 4, 0, 1, 2, 3, 4]
    assert result.datasets().version[:5].tolist() == ["0.1.0"] * 4 + [fqe.__version__]
    assert_same_datasets(result, samples.run_sweep("finished", None, **settings))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("env", fqe.envs.gridworld(["S.G"], slip=0.5)),
        ("loggers", {"uniform": samples.TARGET}),
        ("targets", {"target": samples.UNIFORM}),
        ("models", {"tabular": fqe.Tabular(3, 4, unseen="zero")}),
        ("discount", 0.5),
        ("initial", [1.0, 0.0, 0.0]),
        ("log_horizon", 4),
        ("truth", max),
        ("resamplings", {"episodes": fqe.Exponential()}),
        ("intervals", "basic"),
        ("levels", [0.9, 0.5]),
        ("num_replicates", 51),
    ],
)
def test_a_changed_setting_is_rejected_before_any_cell_runs(
    name, value, version, tmp_path, simulated
):
    problem, settings = samples.make_table_settings()["problems"]["corridor"], {name: value}
    if hasattr(problem, name):
        settings = {"problems": {"corridor": dataclasses.replace(problem, **settings)}}
    directory = copy_fixture("finished", tmp_path, version)
    with pytest.raises(ValueError, match=rf"they differ in \S*{name}\)"):
        samples.run_sweep("finished", directory, num_episodes=[20, 30], **settings)
    assert simulated == []


@pytest.mark.parametrize("version", [1, 2])
def test_a_changed_precision_is_rejected(version, tmp_path):
    directory, settings = copy_fixture("finished", tmp_path, version), samples.make_table_settings()
    with jax.enable_x64(True), pytest.raises(ValueError, match=r"differ in (dtype|the float type)"):
        samples.run_sweep("finished", directory, **settings)


def test_missing_version_1_settings_and_newer_cells_are_rejected(tmp_path):
    directory = copy_fixture("finished", tmp_path)
    (directory / "settings.fqe").unlink()
    with pytest.raises(ValueError, match=r"no settings\.fqe"):
        samples.run_sweep("finished", directory)
    for path in directory.glob("cell-*"):
        fqe.save(path, {"version": 3})
    with pytest.raises(ValueError, match=r"checkpoint version 3.*upgrade"):
        samples.run_sweep("finished", directory)


@pytest.mark.filterwarnings("error:This sweep")
def test_a_grid_grows_along_every_axis_and_reuses_its_cells(tmp_path, simulated):
    options = {"num_datasets": 2, "intervals": "normal", "progress": False, "num_replicates": 100}
    fqe.sweep(studies.KEY, {"corridor": studies.make_problem()}, 40, folder=tmp_path, **options)
    models = {"first": fqe.LoggedReturn(), "mean": fqe.LoggedReturn()}
    problems = {"other": studies.make_problem(), "corridor": studies.make_problem(models=models)}
    options["num_datasets"] = 3
    grown = fqe.sweep(studies.KEY, problems, [39, 40], folder=tmp_path, **options)
    assert len(simulated) == 6 * 3 and simulated[-2:] == [(40, 2), (40, 2)]
    assert_same_datasets(grown, fqe.sweep(studies.KEY, problems, [39, 40], **options))


def test_a_diagnostic_that_stored_datasets_lack_is_nan_for_them(tmp_path):
    expected = studies.run_sweep(folder=tmp_path, num_datasets=2).datasets().converged
    (path,) = tmp_path.glob("cell-*")
    content = fqe.load(path)
    del content["result"].outcomes["converged"]
    fqe.save(path, content)
    actual = studies.run_sweep(folder=tmp_path, num_datasets=3).datasets().converged
    assert expected.notna().all() and actual.isna().tolist() == [True, True, False]


def test_fewer_datasets_reuse_the_first_ones_and_keep_the_files(tmp_path, simulated):
    directory = copy_fixture("finished", tmp_path, 2)
    files = read_files(directory)
    actual = samples.run_sweep("finished", directory, num_datasets=3).datasets()
    expected = samples.run_sweep("finished", directory).datasets().query("dataset < 3")
    pd.testing.assert_frame_equal(actual, expected.reset_index(drop=True), check_exact=True)
    assert simulated == [] and read_files(directory) == files


def test_the_compiled_engine_continues_at_the_first_missing_dataset(tmp_path):
    studies.run_sweep(folder=tmp_path, num_datasets=3, num_replicates=0)
    options = {"num_datasets": 6, "num_replicates": 0}
    actual = studies.run_sweep(folder=tmp_path, compiled=True, **options)
    assert_same_datasets(actual, studies.run_sweep(**options))


@pytest.mark.quick
@pytest.mark.parametrize("version", [1, 2])
def test_library_values_keep_their_released_fingerprints(version):
    values = samples.make_library_values()
    actual = {name: compute_fingerprint(value, version) for name, value in values.items()}
    expected = dict(RELEASED_FINGERPRINTS)
    del actual["user-defined env"], expected["user-defined env"]
    assert actual == expected


@requires_same_bytecode
def test_a_user_defined_env_keeps_its_released_fingerprint():
    assert (
        compute_fingerprint(samples.make_user_env(), 1) == RELEASED_FINGERPRINTS["user-defined env"]
    )


def test_a_user_defined_class_is_identified_by_its_code_and_not_its_line_number():
    def compute_env_fingerprint(source):
        return compute_fingerprint(samples.make_user_env(source))

    source = samples.USER_ENV_SOURCE + "    limit = 5\n"
    expected = compute_env_fingerprint(source)
    assert compute_env_fingerprint("\n\n" + source) == expected
    for old, new in [("state + action", "state - action"), ("2.0", "3.0"), ("= 5", "= 6")]:
        assert compute_env_fingerprint(source.replace(old, new)) != expected


def test_fingerprint_schemas_match_their_classes():
    for cls, (name, schema) in fingerprint_schema.get_class_schemas().items():
        assert set(schema.attributes.values()) <= set(get_field_names(cls)), name
        for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
            has_default = field.default is not field.default_factory  # both MISSING otherwise
            assert has_default or field.name in schema.attributes.values(), (name, field.name)


def test_renamed_reordered_and_new_fields_keep_a_fingerprint(monkeypatch):
    fields = {"new_option": 0, "exponent": 0.6}
    namespace = {"__module__": "jaxfqe.sweeps", "__annotations__": dict.fromkeys(fields, float)}
    renamed = dataclasses.dataclass(type("Renamed", (), fields | namespace))
    schema = define_schema("", "gamma", gamma="exponent")
    expected = compute_fingerprint(fqe.Subsampled(0.7))
    monkeypatch.setattr(fingerprints, "get_class_schemas", lambda: {renamed: ("", schema)})
    monkeypatch.setattr(fingerprints, "get_stable_names", lambda: {renamed: "Subsampled"})
    assert compute_fingerprint(renamed(exponent=0.7)) == expected
    assert compute_fingerprint(renamed(exponent=0.7, new_option=1)) != expected
