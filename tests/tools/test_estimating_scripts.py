"""`tilegrad estimate script.py`."""

import json
import sys
from pathlib import Path

import pytest

import tilegrad
from tilegrad import aliases
from tilegrad.backends import rehearsal
from tilegrad_tools.main import main

SCRIPT = """
import argparse, poptorch, torch

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--width", type=int, default=8)
parser.add_argument("--target", default="bow")
given = parser.parse_args()

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(8, 8), torch.nn.Linear(8, given.width)

    def forward(self, x):
        y = self.last(self.first(x))
        return y.square().mean() if self.training else y

model, options = Net(), poptorch.Options().deviceIterations(3).ipuTarget(given.target)
step = poptorch.trainingModel(model, options)
for x in poptorch.DataLoader(options, torch.zeros(6000, 8), given.batch_size):
    print("loss", step(x).item())
"""
INFERENCE = (
    "assert poptorch.inferenceModel(model.eval(), options)(x).shape == (len(x), given.width)"
)


@pytest.fixture
def estimate(tmp_path, monkeypatch, capsys):
    """Gives the exit status, the standard output and the standard error."""

    def estimate(arguments="", *ending, script=SCRIPT):
        Path("train.py").write_text("\n".join((script, *ending)))
        return main(["estimate", "train.py", *arguments.split()]), *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(aliases, "_REAL_NAMES", dict(aliases._REAL_NAMES))
    yield estimate
    for name in [name for name in sys.modules if name.startswith(("poptorch", "popxl"))]:
        del sys.modules[name]


def test_each_program_gets_the_report_that_the_simulator_gives(estimate):
    status, printed, chatter = estimate("--batch-size 4 --json", INFERENCE)
    training, inference = json.loads(printed)
    assert (training["name"], inference["name"]) == ("Net, training", "Net, inference")
    assert (status, training["verdict"], training["samples"]) == (0, "fits", 12)
    assert chatter.count("loss") == 2  # of the 500 batches
    namespace = {"__name__": "definitions"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train.py"])
        exec(compile(SCRIPT.partition("step =")[0], "train.py", "exec"), namespace)
    model, options, torch = (namespace[name] for name in ("model", "options", "torch"))
    step = tilegrad.trainingModel(model, options.useIpuModel(True))
    step(torch.zeros(12, 8))
    assert step.report().to_dict() == {**training, "name": ""}


@pytest.mark.parametrize(
    ("arguments", "target"), [("", "bow"), ("--target mk1", "mk1"), ("-- --target c600", "c600")]
)
def test_the_target_is_the_scripts_unless_we_are_given_one(estimate, arguments, target):
    assert json.loads(estimate(f"--json {arguments}")[1])["target"] == target


def test_the_exit_status_is_the_verdict(estimate):
    need = json.loads(estimate("--json")[1])["peak_tile_bytes"]
    for share, flag, status, words in [
        (2, "", 0, "Fits on"),
        (1.01, "", 3, "Undecided, but likely to fit"),
        (0.99, "--allow-undecided", 0, "Undecided, but unlikely to fit"),
        (0.5, "--allow-undecided", 1, "Does not fit"),
    ]:
        Path("chip.toml").write_text(f"tile_bytes = {int(share * need)}")
        found, printed, _ = estimate(f"--target chip.toml {flag}")
        assert found == status and words in printed


def test_a_baseline_fails_growth_and_a_missing_program(estimate):
    estimate("--report base.json", INFERENCE)
    status, printed, _ = estimate("--baseline base.json --report new.html", INFERENCE)
    assert status == 0 and printed.count("Within the tolerance of 2%") == 2
    assert all("Baseline" in Path(name).read_text() for name in ("new.html", "new-2.html"))
    status, printed, _ = estimate("--baseline base.json --width 4096", INFERENCE)
    assert status == 1 and printed.startswith("### `Net, training`: Grew beyond")
    status, printed, _ = estimate("--baseline base.json --programs 1", INFERENCE)
    assert status == 1 and "`Net, inference`: In the baseline, but no longer compiled" in printed


def test_untrained_weights_replace_no_checkpoint(estimate):
    for name in ("best.pt", "run.safetensors"):
        Path(name).write_text("a week of training")
    saving = "torch.save(model.state_dict(), 'best.pt'); step.saveCheckpoint('run.safetensors')"
    loading = "model.load_state_dict(torch.load('best.pt')); step.loadCheckpoint('run.safetensors')"
    assert len(json.loads(estimate("--json", saving, loading, INFERENCE)[1])) == 2
    assert (
        Path("best.pt").read_text() == Path("run.safetensors").read_text() == "a week of training"
    )


@pytest.mark.parametrize(
    ("script", "status", "phrase"),
    [
        ("pass", 2, "compiled no program."),
        ("1 / 0", 2, "compiled no program: it raised ZeroDivisionError"),
        (f"{SCRIPT}assert step(x) < 0.1", 0, "left out: it raised AssertionError, with ones"),
        (f"{SCRIPT}while step(x) > 0.1: pass", 0, "it made 20 calls without a new program"),
        (f"{SCRIPT}poptorch.inferenceModel(model)(x[:, :3])", 2, "tilegrad estimate: "),
    ],
    ids=["empty", "broken", "asserting", "endless", "second program broken"],
)
def test_a_script_that_ends_early(estimate, monkeypatch, script, status, phrase):
    monkeypatch.setattr(rehearsal, "MOST_CALLS", 20)
    found, _, chatter = estimate(script=script)
    assert found == status and phrase in chatter


def test_a_popxl_script(estimate):
    script = (
        "import popxl, popxl_addons\n"
        "with (ir := popxl.Ir()).main_graph:\n"
        "    sink = popxl_addons.host_store(popxl.variable([1.0, 2.0]) * 2)\n"
        "with popxl.Session(ir, 'ipu_hw') as session:\n"
        "    assert session.run()[sink].shape == (2,)\n"
    )
    status, printed, chatter = estimate(script=script)
    assert (status, chatter) == (0, "") and printed.startswith("Session\nFits on 1 mk2 IPU")
