"""PopTorch's enumerations."""

from enum import Enum, IntEnum


class OutputMode(IntEnum):
    """Which micro-batches' results a call returns."""

    Final = 0
    EveryN = 1
    All = 2
    Sum = 3
    Default = 4


class AutoStage(IntEnum):
    """How blocks become stages when none are listed."""

    SameAsIpu = 0
    AutoIncrement = 1


class DataLoaderMode(IntEnum):
    """Whether batches are loaded ahead of their use."""

    Sync = 0
    Async = 1
    AsyncRebatched = 2


class ReductionType(IntEnum):
    """How the gradients of an update's micro-batches are combined."""

    Sum = 0
    Mean = 1
    NoReduction = 2


class SharingStrategy(IntEnum):
    """Accepted for PopTorch's sake: PyTorch's workers share tensors in their own way."""

    SharedMemory = 0
    FileSystem = 1
    Fork = 2
    ForkServer = 3


class MeanReductionStrategy(IntEnum):
    """Whether a mean of gradients is kept up to date, or divided at the end."""

    Running = 0
    Post = 1
    PostAndLoss = 2


class ConnectionType(IntEnum):
    """Whether an executor may run, or only compile."""

    Always = 0
    OnDemand = 1
    Never = 2


class Liveness(IntEnum):
    """When phased execution keeps tensors on the chip."""

    AlwaysLive = 0
    OffChipAfterFwd = 1
    OffChipAfterFwdNoOverlap = 2
    OffChipAfterEachPhase = 3


class SyncPattern(IntEnum):
    """Which IPUs synchronise together."""

    Full = 0
    SinglePipeline = 1
    ReplicaAndLadder = 2


class CommGroupType(IntEnum):
    """How replicas form groups."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    NoGrouping = 3


class MultiConvPlanType(IntEnum):
    """Whether the convolutions of a `MultiConv` share the tiles or take turns."""

    Parallel = 0
    Serial = 1


class HalfFloatCastingBehavior(IntEnum):
    """Deprecated in PopTorch, and without effect."""

    FloatDowncastToHalf = 0
    HalfUpcastToFloat = 1
    Default = 2


class VariableRetrievalMode(IntEnum):
    """For weights that differ between replicas, which tilegrad does not have."""

    OnePerGroup = 0
    AllReplicas = 2


class MatMulSerializationMode(Enum):
    """Which dimension of [m, n] x [n, p] is split: m, n, p or none."""

    InputChannels = "input_channels"
    ReducingDim = "reducing_dim"
    OutputChannels = "output_channels"
    Disabled = "none"


class OverlapMode(Enum):
    """Which loop's compute overlaps with a tensor's transfer."""

    NoOverlap = "no_overlap"
    OverlapAccumulationLoop = "overlap_accumulation_loop"
    OverlapDeviceIterationLoop = "overlap_device_iteration_loop"
