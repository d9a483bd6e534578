"""popdist's names, for a script that runs in several processes."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any

from tilegrad.poptorch.settings.base import environment_number
from tilegrad.poptorch.settings.groups import DistributedOptions, process_in_group


def isPopdistEnvSet() -> bool:
    """Whether a launcher started this process, or the script a process group."""
    is_launched = "WORLD_SIZE" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ
    return is_launched or process_in_group() is not None


def getInstanceIndex() -> int:
    """This process's rank."""
    return int(DistributedOptions().processId)


def getNumInstances() -> int:
    """How many processes train together."""
    return int(DistributedOptions().numProcesses)


def getNumLocalReplicas() -> int:
    """The replicas in this process: `POPDIST_NUM_LOCAL_REPLICAS`, or 1."""
    return environment_number("POPDIST_NUM_LOCAL_REPLICAS", 1)


def getNumTotalReplicas() -> int:
    """The replicas in all processes."""
    return getNumLocalReplicas() * getNumInstances()


def getNumIpusPerReplica() -> int:
    """`POPDIST_NUM_IPUS_PER_REPLICA`, or 1."""
    return environment_number("POPDIST_NUM_IPUS_PER_REPLICA", 1)


def init() -> None:
    """Joins the other processes, if there are any."""
    if getNumInstances() > 1:
        import_module("tilegrad.training.distributed").join(getInstanceIndex(), getNumInstances())


def execute_on_instances(
    instances: Collection[int], function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Calls the function in these processes, while the others wait and get None."""
    init()
    result = function(*args, **kwargs) if getInstanceIndex() in instances else None
    if getNumInstances() > 1:
        import_module("tilegrad.training.distributed").wait_for_all()
    return result


def __getattr__(name: str) -> Any:
    if name == "poptorch":
        return import_module(f"{__name__}.poptorch")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
