import subprocess
import sys
from pathlib import Path

COMMAND = [str(Path(sys.executable).with_name("tilegrad")), "run"]
SCRIPT = """
import multiprocessing, subprocess, sys
import popdist.poptorch, poptorch, popxl.ops, popxl_addons, tilegrad
from poptorch.enums import OutputMode
from poptorch.poptorch_core import Error
from popxl.transforms.autodiff import GradGraphInfo

def name():
    return poptorch.__name__

if __name__ == "__main__":
    assert OutputMode is tilegrad.OutputMode and Error is tilegrad.Error
    print(name(), popdist.__name__, popxl.ops.__name__, popxl_addons.__name__, sys.argv[1:])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(name), flush=True)
    subprocess.run([sys.executable, "-c", "import poptorch; print(poptorch.__name__)"], check=True)
    sys.exit(3)
"""


def test_the_old_names_resolve_in_a_script_and_its_children(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([*COMMAND, script, "--help", "-m"], capture_output=True, text=True)
    first = "tilegrad tilegrad.popdist tilegrad.xl.ops tilegrad.xl.addons ['--help', '-m']"
    assert (done.stdout.splitlines(), done.returncode) == ([first, "tilegrad", "tilegrad"], 3), (
        done.stderr
    )


def test_the_poptorch_model_trains():
    root = Path(__file__).parents[2]
    output = subprocess.check_output([*COMMAND, "models/poptorch_digits.py"], cwd=root, text=True)
    assert float(output.split()[-1].rstrip("%")) >= 95  # seeds give 96.7% to 98.1%
