import logging
import os
import pickle
import runpy
import subprocess
import sys
from operator import attrgetter

import numpy as np
import pytest
import torch

import tilegrad
from judges import regression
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
        (lambda o: o.replicationFactor(10**12), AssertionError, "at most 65,536"),
        (lambda o: o.setAvailableMemoryProportion({"IPU0": np.nan}), ValueError, "a share"),
        (lambda o: o.setAvailableMemoryProportion({"IPU0": -1}), ValueError, "a share"),
        (lambda o: o.updatableNamedBuffers("total"), AssertionError, "expected a list"),
        (lambda o: o.sourceLocationExcludes("site"), AssertionError, "expected a list"),
        (lambda o: o.useOfflineIpuTarget(3), AssertionError, "1, 2 or 21"),
        (lambda o: o.setExecutionStrategy("sharded"), AssertionError, "Unexpected type"),
        (lambda o: o.TensorLocations.setWeightLocation(False), AssertionError, "Unexpected type"),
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


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "abc", "RANK": "0"},
        {"WORLD_SIZE": "0", "RANK": "0"},
        {"RANK": "2", "WORLD_SIZE": "2"},
        {"POPDIST_NUM_LOCAL_REPLICAS": "-1"},
        {"POPTORCH_DEFAULT_OPTIONS": '{"deviceIterations": 0}'},
        {"TILEGRAD_DISTRIBUTED_TIMEOUT": "inf", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"},
    ],
    ids=str,
)
def test_a_bad_variable_is_named(variables, monkeypatch):
    for name, value in ({"WORLD_SIZE": "2", "RANK": "0"} | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(tilegrad.Error, match=next(iter(variables))):
        tilegrad.popdist.poptorch.Options()
        tilegrad.popdist.init()


@pytest.mark.parametrize("variable", ["POPTORCH_LOG_LEVEL", "POPTORCH_LOG_DEST"])
def test_a_bad_variable_for_logging_only_warns(variable, monkeypatch, tmp_path):
    monkeypatch.setenv(variable, str(tmp_path / "absent" / "log"))
    with pytest.warns(UserWarning, match=f"{variable} is ignored"):
        runpy.run_path(tilegrad.logs.__file__)


def test_tracepoints_do_nothing():
    channel = tilegrad.profiling.Channel("a")
    with channel.tracepoint("b"):
        assert channel.instrument(channel, "tracepoint") is channel


@pytest.mark.parametrize(
    ("level", "number", "lowest"),
    [
        ("TRACE", 0, logging.DEBUG),
        ("DEBUG", 1, logging.DEBUG),
        ("INFO", 2, logging.INFO),
        ("WARN", 3, logging.WARNING),
        ("ERR", 4, logging.ERROR),
        ("OFF", 6, logging.CRITICAL + 1),
    ],
)
def test_a_log_level_has_a_name_and_a_number(level, number, lowest, monkeypatch):
    logger = logging.getLogger("tilegrad")
    monkeypatch.setattr(logger, "handlers", [])
    for given in (level, number):
        tilegrad.setLogLevel(given)
        found = logger.level
        logger.setLevel(logging.NOTSET)
        assert found == lowest


@pytest.mark.parametrize(
    ("path", "default"),
    {
        "replication_factor": 1,
        "input_group_size": 1,
        "input_group_type": tilegrad.CommGroupType.Consecutive,
        "output_mode": OutputMode.Default,
        "broadcast_buffers": True,
        "auto_round_num_ipus": False,
        "connection_type": tilegrad.ConnectionType.Always,
        "sync_pattern": tilegrad.SyncPattern.Full,
        "cache_path": None,
        "log_dir": ".",
        "max_repeat_logs": 4,
        "execution_strategy.auto_stage": tilegrad.AutoStage.SameAsIpu,
        "Training.accumulation_and_replication_reduction_type": tilegrad.ReductionType.Mean,
        "Training.mean_accumulation_and_replication_reduction_strategy": (
            tilegrad.MeanReductionStrategy.Post
        ),
        "Training.automatic_loss_scaling": False,
        "Precision.stochastic_rounding": False,
        "Precision.partials_type": np.float32,
        "TensorLocations.num_io_tiles": 0,
        "TensorLocations.optimizer_location.on_chip": True,
        "Distributed.numProcesses": 1,
    }.items(),
)
def test_a_default_is_poptorchs(path, default):
    assert attrgetter(path)(Options()) == default


def test_later_settings_undo_or_outrank_earlier_ones(monkeypatch, tmp_path):
    assert Options().enableExecutableCaching("a").enableExecutableCaching(None).cache_path is None
    assert Options().outputMode(OutputMode.All, 3).output_return_period == 1
    assert Options().enableProfiling().profile_dir == "."
    (path := tmp_path / "options.conf").write_text("replicationFactor(2)")
    options = Options().deviceIterations(3).loadFromFile(path)
    assert (options.device_iterations, options.replication_factor) == (3, 2)
    for name in ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL"):
        monkeypatch.setenv(name, "1")
    assert Options().use_model and not Options().small_model


def test_any_process_variables_can_be_named(monkeypatch):
    monkeypatch.setenv("COUNT", "3"), monkeypatch.setenv("PLACE", "2")
    group = Options().Distributed.setEnvVarNames("COUNT", "PLACE")
    assert (group.processId, group.numProcesses) == (2, 3)
    assert (group.disable().processId, group.numProcesses) == (0, 1)


@pytest.mark.parametrize(("version", "target"), [(1, "mk1"), (2, "mk2"), (21, "c600")])
def test_an_offline_target_compiles_for_its_chip_and_does_not_attach(version, target):
    step = tilegrad.inferenceModel(torch.nn.ReLU(), Options().useOfflineIpuTarget(version))
    step.compile(torch.ones(1))
    assert step.report().target == target and not step.isAttachedToDevice()
    assert step.options.connection_type == tilegrad.ConnectionType.Never


def test_the_connection_type_never_forbids_running():
    options = Options().connectionType(tilegrad.ConnectionType.Never)
    with pytest.raises(AssertionError, match="Trying to run a model on an offline device"):
        tilegrad.inferenceModel(torch.nn.ReLU(), options)(torch.ones(1))


def test_names_can_lose_their_modules_and_lines_their_files():
    model, x = regression(torch.nn.Linear(1, 1)), torch.ones(1, 1)
    for options, name in ((None, "body/Gemm:0"), (Options().disableModuleNamescope(), "Gemm:0")):
        (step := tilegrad.inferenceModel(model, options)).compile(x, x)
        assert name in step.getTensorNames()
    hiding = Options().sourceLocationExcludes(["none"]).appendToLocationExcludes("judges.py")
    for options, file in ((None, "judges.py"), (hiding, "test_options.py")):
        tasks = tilegrad.estimate(model, x, x, options=options).operations
        assert file in next(task.source for task in tasks if task.name == "Gemm")
