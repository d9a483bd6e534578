"""The builds of onnxruntime, which are packages that overwrite each other's files."""

from __future__ import annotations

from importlib.metadata import distributions

from tilegrad_compiler.errors import Error

PACKAGES = {"cpu": "onnxruntime", "cuda": "onnxruntime-gpu", "openvino": "onnxruntime-openvino"}
_OTHERS = "cann", "directml", "migraphx", "qnn", "rocm", "training"


def installed() -> list[str]:
    names = *PACKAGES.values(), *(f"onnxruntime-{name}" for name in _OTHERS)
    return [name for name in names if any(distributions(name=name))]


def require_one(provider: str, available: list[str]) -> None:
    build = provider.removesuffix("ExecutionProvider").lower()
    advice = f"Run `tilegrad runtime {build}`."
    if build not in PACKAGES:
        advice = "Install the build of onnxruntime that has it, in the place of all others."
    if len(found := installed()) > 1:
        raise Error(f"{' and '.join(found)} have overwritten each other's files. {advice}")
    if provider not in available:
        raise Error(f"This onnxruntime has no {provider}, only {', '.join(available)}. {advice}")
