"""Hardware detection, and the numerics and compiler options that suit each device."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import jax

from graphdst_jax.config import Precision
from graphdst_jax.errors import UserError
from graphdst_jax.model import Numerics

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},  # XLA does not use AVX-512 by default
    "cuda": {
        "xla_gpu_enable_triton_gemm": False,  # cuBLAS is as fast, and needs no autotuning of each product
        "xla_gpu_dot_merger_threshold_mb": 0,  # merging the decoder's products would copy the word embedding
    },
}
# On x86 without bfloat16 instructions, Eigen's products train 5 to 10% faster than YNNPACK's, the default.
_EIGEN_PRODUCTS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
_DEFAULT_MEMORY_BYTES = 2**34


@dataclasses.dataclass(frozen=True)
class Hardware:
    """The devices that programs are compiled for, and their capabilities."""

    devices: tuple[jax.Device, ...]
    is_cpu: bool
    has_bfloat16: bool
    has_cudnn_attention: bool
    memory_bytes: int  # of one device
    compiler_options: dict[str, Any]

    def choose_numerics(self, precision: Precision = "auto", remat: bool = False) -> Numerics:
        """Resolve `precision`. Raises UserError for an unknown one."""
        if precision not in get_args(Precision):
            raise UserError(f"precision is one of {', '.join(get_args(Precision))}, not {precision!r}")
        dtype = precision if precision != "auto" else "bfloat16" if self.has_bfloat16 else "float32"
        return Numerics(dtype, fused_attention=dtype == "bfloat16" and self.has_cudnn_attention, remat=remat)

    @property
    def training_compiler_options(self) -> dict[str, Any]:
        """`compiler_options`, plus those that suit only the train step."""
        uses_eigen = self.is_cpu and not self.has_bfloat16 and _has_cpu_flag("avx2")
        return self.compiler_options | (_EIGEN_PRODUCTS if uses_eigen else {})

    def select_local_devices(self) -> "Hardware":
        """The devices of this process alone."""
        local = tuple(device for device in self.devices if device.process_index == jax.process_index())
        return dataclasses.replace(self, devices=local)


def detect_hardware(devices: Sequence[jax.Device] | None = None) -> Hardware:
    """Describe `devices`, by default those of all hosts. They are ordered by host."""
    device = jax.local_devices()[0]
    platform = "cuda" if "cuda" in device.client.platform_version.lower() else device.platform
    is_ampere_or_later = platform == "cuda" and float(device.compute_capability) >= 8
    return Hardware(
        devices=tuple(sorted(devices or jax.devices(), key=lambda device: device.process_index)),
        is_cpu=platform == "cpu",
        has_bfloat16=_has_cpu_flag("avx512_bf16") if platform == "cpu" else platform == "tpu" or is_ampere_or_later,
        has_cudnn_attention=is_ampere_or_later,
        memory_bytes=(device.memory_stats() or {}).get("bytes_limit", _DEFAULT_MEMORY_BYTES),
        compiler_options=get_compiler_options(platform),
    )


def get_compiler_options(platform: str) -> dict[str, Any]:
    """XLA's options for `platform`: cpu, cuda or tpu."""
    return _COMPILER_OPTIONS.get(platform, {})


def _has_cpu_flag(flag: str) -> bool:
    flags = Path("/proc/cpuinfo")
    return flags.exists() and flag in flags.read_text()
