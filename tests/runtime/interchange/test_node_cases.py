"""The node tests that ship with onnx: every one passes, but for those that are named here."""

import re
from pathlib import Path

import onnx
import pytest

import tilegrad
from tests.runtime.interchange import node_cases
from tests.runtime.interchange.onnx_models import run

REFUSED = (  # there is no rule, and onnxruntime has no kernel either
    "adagrad|adam|(nesterov_)?momentum|bitcast_bool|dequantizepacked|image_decoder|roialign"
    "|unique_bfloat16"
)
DIFFERENT = {
    r"logsoftmax_small_log_probability_float(32|64|16.*expanded)|sce_small_loss_float(32|64)": (
        "They want log(1 + x) to keep an x that is below the rounding of 1."
    ),
    "attention_4d_causal_fp16": "Two units in the last place of float16.",
    "dft|stft": "onnxruntime's results, which are not exactly zero.",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts what ceil_mode adds as padding, unlike onnxruntime and PyTorch."
    ),
}
NO_GRADIENT = {
    "batchnorm_.*training_mode": "Running statistics have none.",
    "maxunpool_export_with_output_shape": "It runs on onnxruntime.",
    "range_float_type_positive_delta_expanded": "Its inputs decide its size.",
}
REFUSED_COMPILED = "nonmaxsuppression|range_.*_expanded"  # their sizes depend on the data
DIFFERENT_COMPILED = "geglu_tanh"  # onnxruntime's tanh does not reach -1 as early


def among(name, *patterns):
    return any(re.match(f"test_({pattern})", name) for pattern in patterns)


def outcomes(check, names):
    """The names by what the check returned, or by how it failed."""
    found = {True: [], False: [], "refused": [], "different": []}
    for name in names:
        try:
            found[check(name) is not False].append(name)
        except (tilegrad.Error, AssertionError) as error:
            found["refused" if isinstance(error, tilegrad.Error) else "different"].append(name)
    return found


def check_manual(row, count):
    """The manual's counts are those of one release of onnx."""
    page = (Path(__file__).parents[3] / "CONTRIBUTING.md").read_text()
    if f"onnx {onnx.__version__}" in page:
        stated = int(re.search(rf"\| {row} \| ([\d,]+) \|", page)[1].replace(",", ""))
        assert count == pytest.approx(stated, abs=4)  # a few hang on a processor's rounding
    assert count > 500 or row.startswith(("Refused", "Differ"))


def test_values():
    found = outcomes(node_cases.check_values, node_cases.cases())
    assert [name for name in found["refused"] if not among(name, REFUSED)] == []
    assert [name for name in found["different"] if not among(name, *DIFFERENT)] == []
    check_manual("Values match", len(found[True]))
    check_manual("Refused with an error", len(found["refused"]))
    check_manual("Differ", len(found["different"]))


def test_gradients():
    names = [name for name in node_cases.cases() if not among(name, *NO_GRADIENT)]
    found = outcomes(node_cases.check_gradients, names)
    assert found["refused"] == found["different"] == []
    check_manual("Gradients match finite differences", len(found[True]))


def test_compiled_values():
    known = (REFUSED, REFUSED_COMPILED, DIFFERENT_COMPILED, *DIFFERENT)
    names = [name for name in node_cases.cases() if not among(name, *known)]
    names = [name for name in names if "_expanded" not in name][::8]  # compiling takes longer
    found = outcomes(lambda name: node_cases.check_values(name, compiled=True), names)
    assert found["refused"] == found["different"] == []


def test_onnxruntime_sides_with_us_on_the_average_pool():
    model, (x,), *_ = node_cases.cases()[f"test_{list(DIFFERENT)[-1]}"]
    ours = tilegrad.eager.nn.OnnxModule(model)(x).numpy()
    assert ours == pytest.approx(run(model, x=x)["y"], abs=1e-6)
