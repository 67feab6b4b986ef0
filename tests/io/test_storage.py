"""Values round-trip exactly, writes are atomic, and corrupt files are rejected."""

import collections
import dataclasses
import doctest
import io
import json
import os
import re
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfqe as fqe
from jaxfqe.io import storage
from jaxfqe.io.schema import SCHEMAS, get_field_names
from tests.io.saved import samples

EPISODES = samples.make_episodes()
FIXTURES = sorted(samples.get_fixture_path("episodes").parent.glob("*.fqe"))


def assert_identical(actual, expected):
    if isinstance(expected, jax.Array) and jnp.issubdtype(expected.dtype, jax.dtypes.prng_key):
        assert actual == expected
        return
    if isinstance(expected, np.ndarray | jax.Array):
        np.testing.assert_array_equal(actual, np.asarray(expected), strict=True)
        return
    assert type(actual) is type(expected)
    if dataclasses.is_dataclass(expected):
        for name in get_field_names(expected):
            assert_identical(getattr(actual, name), getattr(expected, name))
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        np.testing.assert_equal(actual, expected)


@pytest.fixture
def path(tmp_path):
    fqe.save(tmp_path / "log.fqe", EPISODES)
    return tmp_path / "log.fqe"


def rewrite_members(path, edit):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, edit(name, content))


@pytest.mark.parametrize("name", samples.SAMPLES)
def test_a_round_trip_changes_nothing(name, path):
    value = EPISODES if name == "episodes" else fqe.load(samples.get_fixture_path(name))
    fqe.save(path, value)
    assert_identical(fqe.load(path), value)
    assert repr(fqe.load(str(path))) == repr(value)
    assert os.listdir(path.parent) == [path.name]


def test_version_1_episodes_load():
    data = fqe.load(samples.get_fixture_path("episodes", 1))
    assert data.labels.episodes.tolist() == ["$x$", "007", "Zoë", "王"]
    assert data.returns().tolist() == [4, 1, 3, 1]
    assert (data.labels.get_state_label(1), data.labels.get_action_label(1)) == ("well", "treat")
    assert data.terminated[data.last].tolist() == [True, True, True, False]


@pytest.mark.quick
def test_version_1_results_load():
    fit, result, comparison = fqe.load(samples.get_fixture_path("results", 1)).values()
    np.testing.assert_allclose(fit.value, 2, 1e-6)
    np.testing.assert_allclose(fit.q.table(), [[1, 2], [1, 2]], 1e-6)
    assert {name for name, _ in result.most_influential(4)} == {"$x$", "007", "Zoë", "王"}
    quantiles = np.quantile(result.replicates, [0.1, 0.9])
    np.testing.assert_allclose(result.interval(0.8, "percentile"), quantiles, 0.05)
    assert "only 4 independent" in " ".join(result.warnings)
    assert comparison.names == ("wait", "treat", 0.25)
    np.testing.assert_allclose(comparison.estimates, [1, 2, 1.25], 1e-6)
    np.testing.assert_allclose(comparison.difference("treat").estimate, 0.75, 1e-6)
    assert "only 3 independent" in " ".join(comparison.warnings)


@pytest.mark.parametrize("fixture", ["fits", "selected-fits"])
def test_version_1_q_functions_give_the_recorded_values(fixture):
    for name, (fit, arguments, expected) in fqe.load(samples.get_fixture_path(fixture, 1)).items():
        assert np.ptp(expected) > 1
        np.testing.assert_allclose(jax.jit(fit.q)(*arguments), expected, 1e-3, 1e-3, err_msg=name)


def test_version_1_checks_and_selections_load():
    fit = fqe.load(samples.get_fixture_path("selected-fits", 1))["auto"][0]
    assert fit.selection.model is None and fit.selection.description.startswith("linear")
    assert fit.selection.reasons[0] in repr(fit)
    assert isinstance(fit.checks["history"], fqe.models.ModelCheck)


def test_version_1_per_step_q_functions_give_the_recorded_values():
    for name, (fit, arguments, expected) in fqe.load(
        samples.get_fixture_path("step-fits", 1)
    ).items():
        assert np.ptp(expected, axis=0).min() > 0.5
        actual = [fit.q(*arguments, step=step) for step in range(3)]
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, err_msg=name)


def test_version_1_sweeps_load():
    (row,) = fqe.load(samples.get_fixture_path("sweep", 1)).table()
    expected = {"problem": "bandit", "logger": "on-policy", "target": "only", "horizon": 1}
    expected |= {"num_episodes": 10, "level": 0.9, "truth": 2, "coverage": 1, "num_datasets": 3}
    assert expected.items() <= row.items()


def test_version_1_values_of_every_kind_load():
    assert_identical(fqe.load(samples.get_fixture_path("values", 1)), samples.make_values())


@pytest.mark.parametrize("name", [*samples.RESAMPLINGS, "comparison"])
def test_version_1_results_extend_to_the_recorded_replicates(name):
    loaded, expected = fqe.load(samples.get_fixture_path("extensions", 1))[name]
    actual = samples.run_bootstrap(name, 10, extend=loaded)
    if name == "comparison":
        actual, expected = actual["b"], expected["b"]
    assert len(actual.replicates) == 30
    np.testing.assert_allclose(actual.replicates, expected.replicates, 1e-5)
    np.testing.assert_allclose(actual.influence, expected.influence, 1e-4, 1e-6)


def read_stored_leaves(path):
    """The literals and array bytes of a file by manifest path, read without jaxfqe."""
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("jaxfqe.json"))
        leaves = jax.tree.leaves_with_path(manifest["value"], is_leaf=lambda node: node is None)
        leaves = {jax.tree_util.keystr(keys): leaf for keys, leaf in leaves}
        return {
            name: archive.read(f"{leaf}.npy") if name.endswith("['array']") else repr(leaf)
            for name, leaf in leaves.items()
        }


@pytest.mark.quick
@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_every_stored_field_survives_loading(fixture, path):
    fqe.save(path, fqe.load(fixture))
    assert read_stored_leaves(fixture).items() <= read_stored_leaves(path).items()


def test_every_class_occurs_in_a_fixture():
    def read_manifest(name):
        with zipfile.ZipFile(samples.get_fixture_path(name)) as archive:
            return archive.read("jaxfqe.json").decode()

    class_names = re.findall(r'"class": \["(\w+)"', "".join(map(read_manifest, samples.SAMPLES)))
    assert set(class_names) == set(SCHEMAS)


@pytest.mark.quick
@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema_maps_every_field_of_its_class(name):
    schema = SCHEMAS[name]
    assert sorted(schema.attributes.values()) == sorted(get_field_names(schema.resolve_class()))


def test_a_loaded_result_gives_other_intervals_and_can_be_extended(path):
    def run_bootstrap(num_replicates, **options):
        arguments = fqe.Tabular(2, 2), EPISODES, [[0.75, 0.25]] * 2, 2
        return fqe.bootstrap(
            jax.random.key(0), *arguments, num_replicates=num_replicates, **options
        )

    result = run_bootstrap(100)
    fqe.save(path, result)
    loaded = fqe.load(path)
    assert_identical(loaded, result)
    for method in ("bca", "basic", "normal"):
        assert loaded.interval(0.7, method) == result.interval(0.7, method)
    extended = run_bootstrap(100, extend=loaded).replicates
    np.testing.assert_array_equal(extended, run_bootstrap(100, extend=result).replicates)
    assert len(extended) == 200


def test_a_fit_that_holds_a_user_function_is_rejected_with_the_remedy(path):
    fit = fqe.load(samples.get_fixture_path("fits"))["polynomial"][0]
    user_fit = dataclasses.replace(fit, q=dataclasses.replace(fit.q, features=lambda *pair: pair))
    with pytest.raises(ValueError, match=r"value\.q\.features, which is a callable.*q=None"):
        fqe.save(path, user_fit)
    fqe.save(path, dataclasses.replace(user_fit, q=None))
    assert fqe.load(path).value == fit.value


def test_an_array_with_two_references_is_stored_once(path):
    array = np.arange(10_000)
    fqe.save(path, [array, array, array + 1])
    assert path.stat().st_size < 2.1 * array.nbytes
    assert_identical(fqe.load(path), [array, array, array + 1])


def test_containers_and_unusual_values(path):
    nested = {"pixels": np.ones((6, 2, 2), np.uint8), "pair": (np.arange(6.0), np.ones(6, bool))}
    value = {
        "log": dataclasses.replace(EPISODES, observation=nested, next_observation=nested),
        ("a", 1): [None, True, 2**80, np.nan, -np.inf, np.float32(0.1), "\udc80\0"],
        "ids": np.array([1, "1", 1.5, None, (2, 3)], object),
        "days": np.array(["2024-02-01"], "datetime64[D]"),
        "empty": np.zeros((0, 3), object),
        "transposed": np.arange(6).reshape(2, 3).T,
    }
    fqe.save(path, value)
    assert_identical(fqe.load(path), value)


def test_outputs_of_jit_are_saved_and_tracers_are_rejected(path):
    key = jax.random.key(3)
    fqe.save(path, (jax.jit(lambda data: data)(EPISODES), key, jnp.array([0.375], jnp.bfloat16)))
    data, loaded, bfloat16_array = fqe.load(path)
    assert data.returns().tolist() == [4, 1, 3, 1]
    assert loaded == key
    assert bfloat16_array.tolist() == [0.375]
    with pytest.raises(ValueError, match="save it outside"):
        jax.jit(lambda data: fqe.save(path, data))(EPISODES)


def test_invalid_arguments_are_named(path):
    point = collections.namedtuple("Point", "x")(np.zeros(6))
    with pytest.raises(ValueError, match=r"value\['a'\]\.observation, which has type Point"):
        fqe.save(path, {"a": dataclasses.replace(EPISODES, observation=point)})
    with pytest.raises(ValueError, match=r"save\(path, value\)"):
        fqe.save(EPISODES, path)
    with pytest.raises(ValueError, match="is a directory"):
        fqe.save(path.parent, EPISODES)
    with pytest.raises(FileNotFoundError, match="Create it first"):
        fqe.save(path.parent / "new" / "log.fqe", EPISODES)


def test_an_interrupted_save_leaves_the_old_file(path, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    original = path.read_bytes()
    monkeypatch.setattr(np, "save", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fqe.save(path, EPISODES.select([0]))
    assert path.read_bytes() == original
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(os.name != "posix", reason="links and modes")
def test_saving_again_keeps_links_permissions_and_bytes(path):
    original, link = path.read_bytes(), path.with_name("link")
    link.symlink_to(path)
    path.chmod(0o600)
    fqe.save(link, EPISODES)
    assert link.is_symlink()
    assert (path.stat().st_mode & 0o777, path.read_bytes()) == (0o600, original)


def test_a_truncated_or_bit_flipped_file_is_rejected_or_loads_unchanged(path):
    content, rng = path.read_bytes(), np.random.default_rng(0)
    for size in range(0, len(content), 61):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="damaged"):
            fqe.load(path)
    for offset in rng.integers(len(content), size=400):
        flipped = bytearray(content)
        flipped[offset] ^= 1 << rng.integers(8)
        path.write_bytes(flipped)
        try:
            loaded = fqe.load(path)
        except ValueError as error:
            assert "damaged" in str(error)
        else:
            assert_identical(loaded, EPISODES)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"version": 1', b'"version": 2'),
        (b'"Episodes"', b'"os.system"'),
        (b'"notes"', b'"remarks"'),
        (b'"tuple"', b'"set"'),
    ],
)
def test_a_newer_file_asks_for_an_upgrade(path, old, new):
    rewrite_members(path, lambda _, content: content.replace(old, new))
    with pytest.raises(ValueError, match=r"newer jaxfqe.*upgrade"):
        fqe.load(path)


def test_a_field_that_is_newer_than_the_file_takes_its_default(path):
    def remove_labels(name, content):
        if name != "jaxfqe.json":
            return content
        manifest = json.loads(content)
        del manifest["value"]["class"][1]["labels"]
        return json.dumps(manifest)

    rewrite_members(path, remove_labels)
    assert fqe.load(path).labels.states is None


def test_a_pickle_inside_is_never_unpickled(path):
    pickled = io.BytesIO()
    np.save(pickled, np.array([{}], object))
    rewrite_members(path, lambda name, content: pickled.getvalue() if name == "0.npy" else content)
    with pytest.raises(ValueError, match="damaged"):
        fqe.load(path)


def test_the_docstring_example_runs():
    results = doctest.testmod(storage)
    assert results.attempted and not results.failed


def test_foreign_and_missing_files(tmp_path):
    np.savez(tmp_path / "other.npz", reward=np.ones(3))
    with pytest.raises(ValueError, match=r"not written by `jaxfqe\.save`"):
        fqe.load(tmp_path / "other.npz")
    with pytest.raises(FileNotFoundError):
        fqe.load(tmp_path / "missing.fqe")
