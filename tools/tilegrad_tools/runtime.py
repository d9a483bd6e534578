"""Installs one build of onnxruntime in the place of all others."""

from __future__ import annotations

import argparse
import subprocess
import sys
from importlib.metadata import distributions, requires
from tempfile import TemporaryDirectory

import tilegrad
from tilegrad.backends.builds import PACKAGES, installed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("build", choices=list(PACKAGES))


def main(options: argparse.Namespace) -> int:
    wanted = _requirement(options.build)
    with TemporaryDirectory() as folder:  # first, so that a failed download removes nothing
        _pip("download", "--dest", folder, wanted)
        if present := installed():
            _pip("uninstall", "--yes", *present)
        _pip("install", "--no-index", "--find-links", folder, wanted)
    return 0


def _requirement(build: str) -> str:
    ours = next(x for x in requires("tilegrad") or () if x.startswith("onnxruntime"))
    versions = ours.removeprefix("onnxruntime")
    if build != "cuda":
        return PACKAGES[build] + versions
    if any(distributions(name="nvidia-cuda-runtime-cu12")):  # as a PyTorch for CUDA 12 has
        versions += ",<1.25"
    return f"{PACKAGES[build]}[cuda,cudnn]{versions}"


def _pip(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", *arguments], check=False).returncode:
        raise tilegrad.Error(f"`pip {arguments[0]}` failed, for the reason above.")
