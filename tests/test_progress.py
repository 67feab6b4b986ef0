import io
import os
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import run_kernel

import jaxfqe
from jaxfqe._core.progress import create_progress_bar

NOTEBOOK_CELL = f"""
import contextlib, io
from {create_progress_bar.__module__} import {create_progress_bar.__name__} as create_bar

create_bar(3, " refits", True, delay=0).close()
with contextlib.redirect_stderr(io.StringIO()) as log_file:
    create_bar(3, " refits", True, delay=0).close()
assert log_file.getvalue() == ""
"""


def capture_bar_output(monkeypatch, is_terminal, show, **options):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    with create_progress_bar(3, " refits", show, **options) as bar:
        bar.update(3)
    return stream.getvalue()


@pytest.mark.quick
@pytest.mark.skipif("TQDM_DISABLE" in os.environ, reason="TQDM_DISABLE disables all bars")
def test_bar_is_displayed_on_a_terminal(monkeypatch):
    assert "3/3" in capture_bar_output(monkeypatch, is_terminal=True, show=True, delay=0)


@pytest.mark.quick
@pytest.mark.parametrize(("is_terminal", "show"), [(False, True), (True, False)])
def test_redirected_or_disabled_bar_writes_nothing(is_terminal, show, monkeypatch):
    assert capture_bar_output(monkeypatch, is_terminal, show, delay=0) == ""


def test_bar_is_disabled_without_standard_error(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)  # as under pythonw
    with create_progress_bar(3, " refits", True, delay=0) as bar:
        assert bar.disable


@pytest.mark.parametrize(
    ("variables", "is_displayed"), [({}, True), ({"TQDM_DISABLE": "1"}, False)]
)
def test_bar_in_a_notebook_respects_tqdm_disable_and_redirection(
    variables, is_displayed, tmp_path, monkeypatch
):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    environment = os.environ | variables | {"IPYTHONDIR": str(tmp_path)}
    messages = []
    with run_kernel(env=environment, cwd=Path(jaxfqe.__file__).parents[1]) as client:
        reply = client.execute_interactive(NOTEBOOK_CELL, output_hook=messages.append, timeout=300)
    assert reply["content"]["status"] == "ok", reply["content"]
    output = "".join(message["content"].get("text", "") for message in messages)
    assert ("0/3" in output) == is_displayed
