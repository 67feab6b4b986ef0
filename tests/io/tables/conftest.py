import pytest

import jaxfqe as fqe


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="log.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read_csv(write_file):
    return lambda content, **layout: fqe.read(write_file(content), **layout)
