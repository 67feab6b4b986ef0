import json
import shlex

import pytest

from jaxfqe.cli import main
from tests.cli.logs import write_ward_files


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a directory that contains log.csv and policy.csv."""
    monkeypatch.chdir(tmp_path)
    write_ward_files()
    return tmp_path


@pytest.fixture
def run_command(capsys):
    def run_main(command):
        status = main(shlex.split(command))
        output = capsys.readouterr()
        assert status == 0, output.err
        return json.loads(output.out) if "--json" in command else output.out

    return run_main
