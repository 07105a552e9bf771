"""torch's process-wide switches, which a script sets once and every worker must then share."""

from contextlib import suppress
from functools import partial, reduce
from typing import Any

import torch
from torch.backends import cuda

# Under torch.backends. One that is above others comes first, since setting it resets them.
_ATTRIBUTES = (
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.allow_tf32",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cuda.matmul.allow_tf32",
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
)


def _attribute(path: str) -> tuple[Any, Any]:
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, torch.backends)
    return partial(getattr, owner, name), partial(setattr, owner, name)


_SWITCHES: dict[str, tuple[Any, Any]] = {
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "anomaly": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    **{
        f"{kind}_sdp": (getattr(cuda, f"{kind}_sdp_enabled"), getattr(cuda, f"enable_{kind}_sdp"))
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
    **{path: _attribute(path) for path in _ATTRIBUTES},
}


def process_settings() -> dict[str, Any]:
    settings = {}
    for name, (get, _) in _SWITCHES.items():
        with suppress(RuntimeError):  # an old TF32 switch refuses to be read once a new one is set
            settings[name] = get()
    return settings


def adopt_process_settings(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if process_settings().get(name) != value:
            _SWITCHES[name][1](value)
