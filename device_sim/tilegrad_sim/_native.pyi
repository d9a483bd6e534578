from enum import Enum

import numpy as np
import numpy.typing as npt

_Numbers = npt.NDArray[np.int64]
_Pair = tuple[int, int]

class Machine:
    panel_inputs: int
    panel_outputs: int
    def __init__(self, **figures: float) -> None: ...

class Resident(Enum):
    nothing = 0
    weights = 1
    result = 2

class Product:
    def __init__(
        self,
        groups: int,
        batch: int,
        inputs: int,
        outputs: int,
        field: _Pair,
        kernel: _Pair,
        stride: _Pair,
        transposed: bool,
        of_weights: bool,
        resident: Resident,
        /,
    ) -> None: ...

class Plan:
    matrix_unit: bool
    swapped: bool
    expanded: bool
    group_split: int
    row_split: int
    input_split: int
    output_split: int
    serial_inputs: int
    serial_outputs: int
    exchange: float
    multiply: float
    reduce: float
    sync: float
    scratch: int
    most: int
    result: int
    cycles: float
    tiles: int

def matrix_unit_cycles(machine: Machine, panels: int, rows: int, runs: int, /) -> float: ...
def plan_product(machine: Machine, product: Product, limit: int, /) -> Plan: ...
def account(
    allocations: _Numbers, tiles: int, steps: int, /
) -> tuple[_Numbers, _Numbers, _Numbers, _Numbers]: ...
