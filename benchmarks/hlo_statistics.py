"""Kernels and memory traffic of a compiled program, counted from its optimised HLO text."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jax.stages import Compiled

_KERNEL_OPCODES = {"fusion", "custom-call", "copy"}
_ARRAY = re.compile(r"\b(?:pred|[a-z]+([0-9]+))\[([0-9,]*)\]")
_DEFINITION = re.compile(r"(?P<name>%[\w.-]+) = (?P<type>.+?) (?P<opcode>[a-z-]+)\((?P<operands>[^)]*)\)(?P<rest>.*)")


class Kernel(NamedTuple):
    name: str
    is_matrix_product: bool
    traffic_bytes: int  # assuming that it reads each operand and writes each result once


def iterate_kernels(hlo_text: str) -> Iterator[Kernel]:
    """The kernels of the entry computation. Loop bodies are not included."""
    sizes: dict[str, int] = {}
    for line in _DEFINITION.finditer(hlo_text.rpartition("\nENTRY")[2]):
        sizes[line["name"]] = _count_bytes(line["type"])
        if line["opcode"] in _KERNEL_OPCODES:
            read_bytes = sum(sizes[operand] for operand in re.findall(r"%[\w.-]+", line["operands"]))
            is_product = "gemm" in line["name"] or "cublas" in line["rest"]
            yield Kernel(line["name"], is_product, read_bytes + sizes[line["name"]])


def summarise_program(compiled: Compiled) -> dict[str, float]:
    """Kernel counts, traffic and temporary memory."""
    kernels = list(iterate_kernels(compiled.as_text() or ""))
    products, others = ([k for k in kernels if k.is_matrix_product == kind] for kind in (True, False))
    return {
        "product_kernels": len(products),
        "other_kernels": len(others),
        "product_traffic_gb": round(sum(kernel.traffic_bytes for kernel in products) / 1e9, 2),
        "other_traffic_gb": round(sum(kernel.traffic_bytes for kernel in others) / 1e9, 2),
        "temporary_gb": round(compiled.memory_analysis().temp_size_in_bytes / 1e9, 2),  # type: ignore[union-attr]
    }


def _count_bytes(hlo_type: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(int(size) for size in sizes.split(",") if size)
        for bits, sizes in _ARRAY.findall(hlo_type)
    )
