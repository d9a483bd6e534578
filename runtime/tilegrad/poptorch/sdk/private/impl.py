"""`poptorch._impl`. PopTorch swaps a wrapped model's classes, and tilegrad leaves them."""


def unwrapModelIfNecessary(model: object) -> None:
    """Has nothing to undo."""


def rewrapModelIfNecessary(model: object) -> None:
    """Has nothing to do again."""
