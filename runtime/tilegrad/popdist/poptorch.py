"""Options whose replication and process identity come from the launcher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilegrad import popdist
from tilegrad.poptorch import options
from tilegrad.poptorch.settings.groups import DistributedOptions
from tilegrad_compiler.errors import Error


def _refusing(name: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        """Raises, for the launcher decides this."""
        raise Error(f"Cannot call `{name}` with popdist.poptorch.Options: the launcher decides.")

    return refuse


class _FixedDistribution(DistributedOptions):
    configureProcessId = _refusing("configureProcessId")
    setEnvVarNames = _refusing("setEnvVarNames")
    disable = _refusing("disable")


class Options(options.Options):
    """`ipus_per_replica` is only recorded: a model's blocks say how many IPUs it takes."""

    useIpuId = _refusing("useIpuId")
    replicationFactor = _refusing("replicationFactor")

    def __init__(self, ipus_per_replica: int | None = None) -> None:
        super().__init__()
        self._set("ipus_per_replica", ipus_per_replica or popdist.getNumIpusPerReplica(), int)
        super().replicationFactor(popdist.getNumLocalReplicas())
        self._set("Distributed", _FixedDistribution())
