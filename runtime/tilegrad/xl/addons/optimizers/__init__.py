"""Modules that update one variable."""

from tilegrad.xl.addons.optimizers import adam

__all__ = ["adam"]
