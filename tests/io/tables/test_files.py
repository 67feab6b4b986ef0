"""All file formats and data frame types give the same episodes."""

import decimal
import gzip
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxfqe as fqe
from tests.io.tables.logs import (
    CLINIC_CSV,
    TRANSITIONS,
    assert_same_episodes,
    build_episodes,
    list_transitions,
    make_clinic_frame,
    sample_columns,
)

FORMATS = ["csv", "tsv", "csv.gz", "parquet", "jsonl", "json", "npz", "h5", "pandas", "polars"]
FORMATS += ["arrow", "dict", "records", "xlsx", "dta", "feather", "columns.json", "partitions"]


def make_source(columns, source_format, directory):
    lists = {name: column.tolist() for name, column in columns.items()}
    frame, path = pd.DataFrame(lists), directory / f"log.{source_format}"
    frame_builders = {
        "pandas": lambda: frame,
        "polars": lambda: pl.DataFrame(lists),
        "arrow": lambda: pl.DataFrame(lists).to_arrow(),
        "dict": lambda: columns,
        "records": lambda: frame.to_dict("records"),
    }
    if source_format in frame_builders:
        return frame_builders[source_format]()
    if source_format == "parquet":
        frame.to_parquet(path)
    elif source_format == "partitions":
        frame.to_parquet(path, partition_cols=["action"])
    elif source_format == "feather":
        frame.to_feather(path)
    elif source_format == "xlsx":
        frame.to_excel(path)
    elif source_format == "dta":
        frame.map(str).where(frame.map(np.ndim) > 0, frame).infer_objects().to_stata(
            path, version=118
        )
    elif source_format == "columns.json":
        frame.to_json(path)
    elif source_format.startswith("json"):
        frame.to_json(path, orient="records", lines=source_format == "jsonl")
    elif source_format == "npz":
        np.savez(path, **columns)
    elif source_format == "h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            for name, column in columns.items():
                file[name] = lists[name] if column.dtype.kind == "U" else column
    else:
        frame.to_csv(path, sep="\t" if source_format == "tsv" else ",")
    return path


@pytest.mark.quick
@pytest.mark.parametrize("has_vectors", [False, True])
@pytest.mark.parametrize("source_format", FORMATS)
def test_shuffled_rows_give_the_original_episodes(source_format, has_vectors, tmp_path):
    columns = sample_columns(FORMATS.index(source_format), has_vectors=has_vectors)
    order = np.random.default_rng(0).permutation(len(columns["reward"]))
    shuffled = {name: column[order] for name, column in columns.items()}
    assert_same_episodes(
        fqe.read(make_source(shuffled, source_format, tmp_path)), build_episodes(columns)
    )


@pytest.mark.parametrize("source_format", FORMATS)
def test_text_labels_are_preserved(source_format, tmp_path):
    columns = {name: np.array(column.tolist()) for name, column in make_clinic_frame().items()}
    assert list_transitions(fqe.read(make_source(columns, source_format, tmp_path))) == TRANSITIONS


@pytest.mark.parametrize(
    "transform",
    [
        lambda frame: frame.set_index(["patient", "step"]),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype({"state": "category", "action": "category"}),
        lambda frame: frame.astype(object),
        lambda frame: frame.assign(unused=[object(), 1, "a", None, [], {}]),
        lambda frame: frame.assign(step=pd.to_datetime(frame.step, unit="D", utc=True))[::-1],
        lambda frame: pl.from_pandas(frame).with_columns(pl.col("state").cast(pl.Categorical)),
        lambda frame: frame.to_records(index=False),
        lambda frame: frame.to_dict(),
        lambda frame: frame.assign(step=[pd.Period("2023-12") + t for t in frame.step])[::-1],
        lambda frame: frame.assign(
            step=pd.Categorical.from_codes(frame.step, ["start", "middle", "end"], ordered=True)
        )[::-1],
    ],
)
def test_frame_dtypes_do_not_affect_the_result(transform):
    assert list_transitions(fqe.read(transform(make_clinic_frame()))) == TRANSITIONS


@pytest.mark.parametrize("source_format", ["csv.gz", "parquet", "xlsx", "feather", "dta", "jsonl"])
def test_suffix_may_be_upper_case(source_format, tmp_path):
    columns = {name: np.array(column.tolist()) for name, column in make_clinic_frame().items()}
    path = make_source(columns, source_format, tmp_path)
    assert list_transitions(fqe.read(path.rename(tmp_path / path.name.upper()))) == TRANSITIONS


def test_row_key_that_one_column_omits_is_a_missing_cell():
    columns = make_clinic_frame().to_dict() | {"description": "a clinic"}
    del columns["next_state"][3]
    assert list_transitions(fqe.read(columns)) == TRANSITIONS


def test_directory_of_other_files_raises(write_file):
    with pytest.raises(ValueError, match="a directory, but not a Parquet dataset"):
        fqe.read(write_file(CLINIC_CSV).parent)


def test_tensor_column_keeps_its_shape():
    images = np.arange(12.0).reshape(2, 2, 3)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
    data = fqe.read(pa.table({"obs": tensors, "action": [0, 1], "reward": [1, 2]}))
    np.testing.assert_array_equal(data.observation, images)


@pytest.mark.parametrize(
    ("first_id", "convert"),
    [
        (89014103211118510720, lambda ids: list(map(str, ids))),
        (89014103211118510720, list),
        (2**63 + 1, lambda ids: np.array(ids, np.uint64)),
        (10**17 + 1, lambda ids: pa.array(map(decimal.Decimal, ids), pa.decimal128(20))),
    ],
)
def test_long_identifiers_stay_distinct(first_id, convert):
    ids = [first_id, first_id + 1, first_id + 2]
    column = convert(ids)
    data = fqe.read({"episode": column, "state": column, "action": column, "reward": [9, 0, 0]})
    for labels in (data.labels.episodes, data.labels.states, data.labels.actions):
        assert list(map(int, labels)) == ids
    policy = fqe.io.read_policy(dict(zip(ids, ids[::-1], strict=True)), data)
    np.testing.assert_array_equal(policy, np.eye(3)[::-1])


def test_long_identifiers_stay_distinct_next_to_blanks_and_measurements():
    table = {"obs": [2**60 + 1, 2**60 + 2, None], "action": [0, 0, 0], "reward": [0, 0, 0]}
    assert fqe.read(table).observation.tolist() == [0, 1, 2]
    table |= {"obs": [10**10 + 1, 10**10 + 2, 10**10 + 1], "dose": [0.5, 0.5, 0.5]}
    observation = fqe.read(table, observation=["obs", "dose"]).observation
    assert observation[0].tolist() == observation[2].tolist() != observation[1].tolist()


def test_nested_objects_are_flattened_to_columns(write_file):
    rows = [{"obs": {"x": x, "y": 0.5}, "action": 0, "reward": 1} for x in (1.5, 2.5, 1.5)]
    data = fqe.read(write_file("\n".join(map(json.dumps, rows)), "log.jsonl"))
    assert data.observation.tolist() == [[1.5, 0.5], [2.5, 0.5], [1.5, 0.5]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.pkl", b"", "is a pickle"),
        ("log.xls", b"", "Save the spreadsheet as .xlsx"),
        ("log.xlsx", b"no archive", "corrupt"),
        ("log.dta", b"no header", "corrupt"),
        ("log.feather", b"no header", "corrupt"),
        ("log.sav", b"$FL2\x02\0\0\0\xff\xf0", "the file is binary"),
        pytest.param("log.json", b"[" * 1_000_000, "nested too deeply", id="nested JSON"),
        ("log.parquet", b"PAR1 and no more", "corrupt"),
        ("log.npz", b"no archive", "corrupt"),
        ("log.h5", b"no tree", "corrupt"),
        ("log.csv.gz", gzip.compress(CLINIC_CSV.encode(), mtime=0)[:50], "corrupt"),
        ("log.jsonl", b'{"a": 1}\n\n{"a": }\n', "line 3, character 7"),
        ("log.csv", b" \n\n", "empty"),
        ("log.csv", b"action,reward\n", "no rows"),
    ],
)
def test_unreadable_file_raises_with_its_cause(name, content, message, write_file):
    if name.endswith(".h5"):
        pytest.importorskip("h5py")
    with pytest.raises(ValueError, match=message):
        fqe.read(write_file(content, name))


def test_pickled_arrays_are_rejected(tmp_path):
    np.savez(tmp_path / "log.npz", action=np.array([{}], object), reward=[1.0])
    with pytest.raises(ValueError, match="never loaded"):
        fqe.read(tmp_path / "log.npz")


def test_column_of_another_length_is_reported():
    with pytest.raises(ValueError, match="'reward' has 3 rows, but most columns have 2"):
        fqe.read({"state": [0, 1], "action": [0, 1], "reward": [1, 2, 3]})


def test_saved_episodes_are_read_unchanged(tmp_path):
    path = tmp_path / "log.npz"
    fqe.save(path, fqe.read(make_clinic_frame()))
    assert list_transitions(fqe.read(path)) == TRANSITIONS
    with pytest.raises(ValueError, match="Omit `reward`"):
        fqe.read(path, reward="gain")
    fqe.save(path, {"a": 1})
    with pytest.raises(ValueError, match="contains a dict, not episodes"):
        fqe.read(path)


@pytest.mark.parametrize("source_format", ["dict", "h5", "npz"])
@pytest.mark.parametrize("layout", [{}, {"reward": "rewards"}])
def test_d4rl_arrays_are_detected(source_format, layout, tmp_path):
    columns = sample_columns(0, has_vectors=True)
    names = ("observation", "action", "reward", "next_observation")
    arrays = {f"{name}s": columns[name] for name in names}
    arrays["terminals"] = columns["terminated"]
    arrays["timeouts"] = np.roll(columns["step"] == 0, -1) & ~columns["terminated"]
    data = fqe.read(make_source(arrays, source_format, tmp_path), **layout)
    assert list_columns(data) == list_columns(build_episodes(columns))


def list_columns(data):
    next_observation = data.next_observation[~data.terminated]
    return [
        column.tolist() for column in (data.length, data.observation, data.reward, next_observation)
    ]


@pytest.mark.parametrize("ids", [["2024-01-13", "2024-01-14"], [2**64, 2**64 + 1], ["a", 1]])
def test_json_lines_preserve_identifiers(ids, write_file):
    rows = [{"episode": name, "action": 0, "reward": 1} for name in ids]
    data = fqe.read(write_file("\n".join(map(json.dumps, rows)), "log.jsonl"))
    assert sorted(map(str, data.labels.episodes)) == sorted(map(str, ids))


@pytest.mark.parametrize(("separator", "row"), [("\n", 2), ("\r\n", 2), ("\n\n", 3)])
def test_json_lines_report_the_line_of_a_missing_value(separator, row, write_file):
    with pytest.raises(ValueError, match=f"row {row}, column 'reward'"):
        fqe.read(
            write_file('{"action": 0, "reward": 1}' + separator + '{"action": 0}\n', "log.jsonl")
        )
