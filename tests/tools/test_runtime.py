"""`tilegrad runtime`, with a list in the place of pip."""

import subprocess

from tilegrad_tools import runtime
from tilegrad_tools.main import main


def with_pip(monkeypatch, failing=None):
    calls = []

    def run(command, check):
        calls.append(command[3:])
        return subprocess.CompletedProcess(command, command[3] == failing)

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(runtime, "installed", lambda: ["onnxruntime", "onnxruntime-gpu"])
    return calls


def test_all_builds_go_before_one_comes(monkeypatch):
    calls = with_pip(monkeypatch)
    assert main(["runtime", "cuda"]) == 0
    assert [call[0] for call in calls] == ["download", "uninstall", "install"]
    assert calls[1][2:] == ["onnxruntime", "onnxruntime-gpu"]
    assert calls[2][-1].startswith("onnxruntime-gpu[cuda,cudnn]>=1.24")


def test_a_failed_download_removes_nothing(monkeypatch):
    calls = with_pip(monkeypatch, failing="download")
    assert main(["runtime", "cuda"]) == 2 and len(calls) == 1
