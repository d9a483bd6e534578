import logging
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import tilegrad
from tilegrad import Options, OutputMode
from tilegrad.options import ConfigFileError

FILE = """\
# A comment, then a blank line

deviceIterations(2 * 4)  # and one behind
Training.gradientAccumulation(gradient_accumulation=3)
setExecutionStrategy(poptorch.ShardedExecution(poptorch.Stage("a", "é").ipu(1), ["b"]))
setAvailableMemoryProportion({"IPU0": 0.25, "IPU12": 1})
outputMode(poptorch.OutputMode.EveryN, 2).replicationFactor(2)
Precision.setPartialsType(torch.float16)
TensorLocations.setOptimizerLocation(poptorch.TensorLocationSettings().useOnChipStorage(False))
_Popart.set("autoRecomputation", -3)
"""


def test_defaults_and_reading_back():
    options = Options()
    assert (options.device_iterations, options.Training.gradient_accumulation) == (1, 1)
    assert options.defaultOutputMode() and not hasattr(options, "random_seed")
    assert options.Training.gradientAccumulation(np.int64(2)) is options.Training
    assert options.randomSeed(7).random_seed == torch.initial_seed() == 7
    assert options.anchorTensor("a", "b") is None
    assert repr(pickle.loads(pickle.dumps(options))) == repr(options)


@pytest.mark.parametrize(
    "call",
    [
        *("autoRoundNumIPUs()", "enableStableNorm(True)", "useIpuId(3)", "logDir('logs')"),
        *("syncPattern(SyncPattern.SinglePipeline)", "maxRepeatLogs(None)", "modelName('a')"),
        *("relaxOptimizerAttributesChecks()", "enableProfiling()", "logCycleCount(True)"),
        *("appendToLocationExcludes('a', 'b')", "showCompilationProgressBar(False)"),
        *("disableModuleNamescope()", "connectionType(ConnectionType.OnDemand)"),
        *("Training.setConvolutionDithering(True)", "Precision.enableStochasticRounding(True)"),
        *("Precision.enableFloatingPointExceptions(True)", "TensorLocations.numIOTiles(32)"),
        *("_Popart.setPatterns({'a': False})", "_Popart.setEngineOptions({'a': 'b'})"),
        "TensorLocations.setWeightLocation(TensorLocationSettings().useIOTilesToLoad().useIOTilesToStore())",
        "TensorLocations.setActivationLocation(TensorLocationSettings().minElementsForOffChip(9))",
        "TensorLocations.setAccumulatorLocation(TensorLocationSettings().useReplicatedTensorSharding())",
    ],
)
def test_a_setter_is_recorded_and_leaves_results_alone(call, tmp_path):
    (path := tmp_path / "options.conf").write_text(call)
    options = Options().loadFromFile(path)
    assert repr(options) != repr(Options())
    assert tilegrad.inferenceModel(torch.nn.ReLU(), options)(torch.tensor([-1.0, 2])).tolist() == [
        0,
        2,
    ]


@pytest.mark.parametrize(
    ("edit", "kind", "phrase"),
    [
        (lambda o: o.deviceIterations(2.0), AssertionError, "Unexpected type"),
        (lambda o: o.replicationFactor(0), AssertionError, "at least 1"),
        (lambda o: o.outputMode(2), AssertionError, "Unexpected type"),
        (lambda o: o.outputMode(OutputMode.EveryN), AssertionError, "output_return_period"),
        (lambda o: o.setAvailableMemoryProportion({"0": 0.5}), AssertionError, "IPU0"),
        (
            lambda o: o.TensorLocations.numIOTiles(33),
            AssertionError,
            "even number between 32 and 192",
        ),
        (lambda o: o.Distributed.configureProcessId(2, 2), AssertionError, "no process 2"),
        (lambda o: o.Precision.setPartialsType(torch.float64), ValueError, "float16 or float32"),
        (
            lambda o: o.inputReplicaGrouping(2, tilegrad.CommGroupType.Orthogonal),
            ValueError,
            "divide",
        ),
        (lambda o: o.inputReplicaGrouping(1, tilegrad.CommGroupType.All), ValueError, "not be All"),
        (lambda o: o.Jit.traceModel(True), ValueError, "no longer supported"),
        (
            lambda o: o.Training.accumulationAndReplicationReductionType(
                tilegrad.ReductionType.NoReduction
            ),
            ValueError,
            "Mean or",
        ),
        (lambda o: setattr(o, "device_iterations", 2), AttributeError, "by their setters"),
        (lambda o: tilegrad.setLogLevel(5), ValueError, "Unknown log level"),
        (lambda o: tilegrad.ipuHardwareVersion(), AssertionError, "not available"),
    ],
)
def test_bad_values(edit, kind, phrase):
    with pytest.raises(kind, match=phrase):
        edit(Options())


def test_deprecated_setters_only_warn():
    options = Options()
    with pytest.warns(FutureWarning) as caught:
        options.Jit.traceModel(False)
        options.Precision.runningStatisticsAlwaysFloat(True).halfFloatCasting(None)
    assert len(caught) == 3 and repr(options) == repr(Options())


def test_groups_freeze_with_their_options_and_a_clone_is_free():
    tilegrad.DataLoader(options := Options(), [1])
    with pytest.raises(AttributeError, match="Can't modify frozen Options"):
        options.Training.gradientAccumulation(2)
    assert options.clone().Training.gradientAccumulation(2).gradient_accumulation == 2
    assert options.Training.gradient_accumulation == 1


@pytest.mark.parametrize(
    "data",
    [
        FILE.encode(),
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace("\n", " \t\r  ").encode(),
        FILE.encode("utf-16"),
    ],
    ids=["plain", "Windows", "stray blanks", "UTF-16"],
)
def test_a_file_reads_the_same_however_it_is_saved(data, tmp_path):
    (path := tmp_path / "options.conf").write_bytes(data)
    options = Options().loadFromFile(path)
    assert (options.device_iterations, options.Training.gradient_accumulation) == (8, 3)
    assert (options.output_mode, options.output_return_period, options.replication_factor) == (
        OutputMode.EveryN,
        2,
        2,
    )
    assert (
        repr(options.execution_strategy) == "ShardedExecution(Stage('a', 'é').ipu(1), Stage('b'))"
    )
    assert options.available_memory_proportion == {0: 0.25, 12: 1}
    assert options.Precision.partials_type == np.float16 and options._Popart.options == {
        "autoRecomputation": -3
    }
    assert not options.TensorLocations.optimizer_location.on_chip


@pytest.mark.parametrize(
    "line",
    [
        "deviceIterations(",
        "deviceIteration(2)",
        "deviceIterations(1, 2)",
        "device_iterations",
        "print('hello')",
        "deviceIterations(len('ab'))",
        "deviceIterations.__func__.__globals__.clear()",
        "modelName('a' * 10)",
        "loadFromFile('options.conf')",
        "(" * 5000,
        "modelName('a\0')",
    ],
    ids=lambda line: repr(line[:30]),
)
def test_a_bad_line_is_named_and_changes_nothing(line, tmp_path):
    (path := tmp_path / "options.conf").write_text(f"deviceIterations(5)\n{line}\n")
    with pytest.raises(ConfigFileError, match=f"SyntaxError at line 2 of {path}"):
        (options := Options()).loadFromFile(path)
    assert options.device_iterations == 1


def test_json_and_the_environment(monkeypatch):
    text = '{"deviceIterations": 2, "_Popart.set": ["a", 1], "outputMode": "OutputMode.Sum"}'
    variables = {
        "DEFAULT_OPTIONS": text,
        "CACHE_DIR": "cache",
        "SMALL_IPU_MODEL": "1",
        "IPU_MODEL_VERSION": "ipu1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"POPTORCH_{name}", value)
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4"), monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "3")
    options = Options().from_json('{"Training.gradientAccumulation": [3]}')
    assert (options.device_iterations, options.Training.gradient_accumulation) == (2, 3)
    assert (options.output_mode, options._Popart.options) == (OutputMode.Sum, {"a": 1})
    assert (options.cache_path, options.use_model, options.ipu_target) == ("cache", True, "mk1")
    assert (options.Distributed.processId, options.Distributed.numProcesses) == (3, 4)
    assert options.Distributed.setEnvVarNames("NO_COUNT", "NO_RANK").numProcesses == 1
    assert not options.useIpuModel(False).use_model and not tilegrad.ipuHardwareIsAvailable()
    with pytest.raises(ConfigFileError, match="speed is not known"):
        options.from_json('{"speed": 1}')


def test_logging(tmp_path):
    variables = {"POPTORCH_LOG_LEVEL": "INFO", "POPTORCH_LOG_DEST": str(tmp_path / "log")}
    script = "import tilegrad, tilegrad.eager as t; tilegrad.inferenceModel(t.nn.ReLU())(t.ones(1))"
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)
    assert "Compiled ReLU" in (tmp_path / "log").read_text()
    tilegrad.setLogLevel("ERR")
    assert logging.getLogger("tilegrad").level == logging.ERROR
    tilegrad.setLogLevel(3)


def test_tracepoints_do_nothing():
    channel = tilegrad.profiling.Channel("a")
    with channel.tracepoint("b"):
        assert channel.instrument(channel, "tracepoint") is channel
