"""Limits on the command line, control codes in its errors, and failed plots."""

import errno
import os
from pathlib import Path

import pytest

from jaxfqe.cli import main, output


def test_too_many_replicates_are_rejected_before_the_log_is_read(capsys):
    assert main(["evaluate", "absent.csv", "--policy=uniform", "--replicates=1000000000"]) == 2
    assert "must be an integer from 2 to 10,000,000" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", [["a\x1b[2J\nb.csv"], ["log.csv", "--a\x1b[2J\nb"]], ids=["path", "option"]
)
def test_an_error_is_one_line_without_control_codes(capsys, arguments):
    assert main(["evaluate", *arguments, "--policy=uniform"]) == 2
    message = capsys.readouterr().err.removesuffix("\n")
    assert message.isprintable()
    assert "a [2J b" in message


def test_a_failed_plot_keeps_the_old_file(monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := Path("plot.svg")).write_bytes(b"old")
    paths = set(Path().iterdir())
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"), output._open_figure(path):
        pass
    assert (path.read_bytes(), set(Path().iterdir())) == (b"old", paths)
