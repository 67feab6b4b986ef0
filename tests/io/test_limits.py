"""Oversized and malformed files are rejected with their cause, and ordinary ones are read."""

import gzip
import io
import json
import subprocess
import sys
import zipfile

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxfqe as fqe
from jaxfqe.io import atomic_files, limits
from jaxfqe.io.tables import files, text

COLUMNS = {"state": [0, 1], "action": [0, 1], "reward": [1.0, 2.0]}


@pytest.fixture(scope="module")
def data():
    return fqe.read(COLUMNS)


@pytest.fixture
def limit_memory(monkeypatch):
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 1 << 20)


def make_npy_header(shape):
    file = io.BytesIO()
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


def write_archive(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def make_manifest(value='{"array": 0}'):
    return {"jaxfqe.json": f'{{"version": 1, "value": {value}}}'}


def test_too_many_replicates_are_rejected(data):
    with pytest.raises(ValueError, match=r"num_replicates is 1000000000.* to 10,000,000"):
        fqe.bootstrap(jax.random.key(0), fqe.Tabular(2, 2), data, np.eye(2), num_replicates=10**9)


@pytest.mark.parametrize("name", ["log.npz", "log.fqe", "log.xlsx", "log.csv.gz", "log.json.gz"])
def test_a_file_that_expands_past_memory_is_rejected(tmp_path, limit_memory, name):
    path, content = tmp_path / name, b"0" * (1 << 21)
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress(content))
    else:
        members = make_manifest() if name == "log.fqe" else {}
        write_archive(path, members | {"0.npy": content}, zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match=r"^the file expands to .* GiB of memory"):
        fqe.read(path)


@pytest.mark.parametrize("suffix", ["npz", "csv.gz", "parquet", "feather"])
def test_the_row_count_is_limited_by_memory_and_not_by_compression(tmp_path, limit_memory, suffix):
    def write_log(row_count):
        path = tmp_path / f"log.{suffix}"
        columns = dict.fromkeys(COLUMNS, np.zeros(row_count, np.int8))
        if suffix == "npz":
            np.savez_compressed(path, **columns)
        else:
            getattr(pd.DataFrame(columns), "to_" + suffix.removesuffix(".gz"))(path)
        return path

    assert len(fqe.read(write_log(10_000), episode=False).reward) == 10_000
    with pytest.raises(ValueError, match=r"at least 11,00[01] rows.* of memory"):
        fqe.read(write_log(11_000))


def test_a_failed_allocation_is_not_reported_as_corruption(tmp_path, monkeypatch):
    def raise_memory_error(_):
        raise pa.ArrowMemoryError

    monkeypatch.setitem(files._BINARY_READERS, ".feather", raise_memory_error)
    (path := tmp_path / "log.feather").touch()
    with pytest.raises(ValueError, match="does not fit in memory"):
        fqe.read(path)


@pytest.mark.skipif(sys.platform != "linux", reason="resource limits")
def test_the_memory_limit_includes_that_of_the_process(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (12345, -1))
    assert limits.get_memory_limit.__wrapped__() == 12345


def test_a_header_that_declares_terabytes_is_corruption(tmp_path, data):
    header = make_npy_header((10**12,))
    message = "corrupt: an array header declares 8,000,000,000,000 bytes, but 0 follow"
    (tmp_path / "a.npy").write_bytes(header)
    write_archive(tmp_path / "a.npz", {"reward.npy": header})
    write_archive(tmp_path / "a.fqe", make_manifest() | {"0.npy": header})
    for name in ("a.npy", "a.npz"):
        with pytest.raises(ValueError, match=message):
            fqe.io.read_policy(tmp_path / name, data)
    for name in ("a.npz", "a.fqe"):
        with pytest.raises(ValueError, match=message):
            fqe.read(tmp_path / name)


@pytest.mark.parametrize("depth", [101, 100_000])
@pytest.mark.parametrize(("start", "end"), [("[", "]"), ('{"]\\"":', "}")])
def test_deeply_nested_json_is_rejected(tmp_path, data, depth, start, end):
    line = f'{{"reward": {start * depth}1{end * depth}}}\n'
    for name, content in {"a.json": line, "a.jsonl": line * 2}.items():
        (tmp_path / name).write_text(content)
        with pytest.raises(ValueError, match=f"nested too deeply: {depth + 1:,} levels"):
            fqe.read(tmp_path / name)
        with pytest.raises(ValueError, match="nested too deeply"):
            fqe.io.read_policy(tmp_path / name, data)


def test_brackets_in_json_strings_are_not_nesting(tmp_path):
    row = {"action": 0, "reward": 3, "path": "c:\\", "note": '"' + "[{" * 200}
    (path := tmp_path / "log.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    assert fqe.read(path).reward.tolist() == [3, 3]


def test_a_deeply_nested_manifest_is_damage(tmp_path):
    write_archive(tmp_path / "a.fqe", make_manifest('{"list": [' * 5000 + "]}" * 5000))
    with pytest.raises(ValueError, match=r"damaged .*recursion"):
        fqe.load(tmp_path / "a.fqe")


@pytest.mark.parametrize(
    ("content", "message"),
    [("action,reward\n" + "x" * 3_000_000, "line 2 exceeds"), ("x" * 200_000, "cell that exceeds")],
    ids=["line", "cell"],
)
def test_a_long_line_is_not_reported_as_an_empty_file(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(text, "MAX_LINE_SIZE", 1 << 20)
    (path := tmp_path / "log.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        fqe.read(path)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_column_count_is_limited(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"log.{suffix}"
    getattr(pd.DataFrame(COLUMNS), f"to_{suffix}")(path, index=False)
    monkeypatch.setattr(limits, "MAX_COLUMN_COUNT", 3)
    assert fqe.read(path).reward.tolist() == [1, 2]
    monkeypatch.setattr(limits, "MAX_COLUMN_COUNT", 2)
    with pytest.raises(ValueError, match="has 3 columns, but the limit is 2"):
        fqe.read(path)


@pytest.mark.parametrize("cells", [["1", "2", "x"], ["Mild", "mild", "mild"]])
def test_errors_contain_no_control_codes_from_column_names(cells):
    name = "x\x1b[2J\ny"
    with pytest.raises(ValueError, match="categorical") as error:
        fqe.read({name: cells, "action": [0] * 3, "reward": [0] * 3}, observation=name)
    assert str(error.value).isprintable()


@pytest.mark.skipif(sys.platform == "win32", reason="SIGKILL")
def test_a_save_removes_the_temporary_file_of_a_killed_process_only(tmp_path):
    script = (
        "import os, runpy, sys\n"
        "with runpy.run_path(sys.argv[1])['open_atomically'](sys.argv[2]): os.kill(os.getpid(), 9)"
    )
    command = [sys.executable, "-c", script, atomic_files.__file__, tmp_path / "killed.fqe"]
    assert subprocess.run(command, check=False).returncode == -9
    assert len(list(tmp_path.iterdir())) == 1
    with atomic_files.open_atomically(tmp_path / "concurrent") as file:
        fqe.save(tmp_path / "other.fqe", 1)
        file.write(b"ok")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["concurrent", "other.fqe"]
    assert (tmp_path / "concurrent").read_bytes() == b"ok"
