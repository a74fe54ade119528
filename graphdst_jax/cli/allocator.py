"""Settings of glibc's allocator that suit training and tracking on a CPU."""

import importlib.util
import os
import platform

# They train 7% faster on Zen 3, too little for the commands to restart Python, which glibc would need.
# Each step allocates one large buffer. By default glibc unmaps it and faults it in again for the next step.
_SETTINGS = {
    "mmap_max": 0,
    "trim_threshold": 2**40,
    "arena_max": 1,  # the other arenas cannot hold such a buffer
    "hugetlb": 1,
    # Small cached chunks would fence in the freed buffer, and the heap would grow by several copies of it.
    "tcache_count": 0,
    "mxfast": 0,
}


def allocator_environment() -> dict[str, str]:
    """The variables to start a process with. Empty without glibc, with an accelerator plugin, or if already set."""
    has_accelerator = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    if platform.libc_ver()[0] != "glibc" or has_accelerator or "GLIBC_TUNABLES" in os.environ:
        return {}
    return {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _SETTINGS.items())}
