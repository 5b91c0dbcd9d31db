import platform
import sys
from importlib import import_module

BENCHMARKS = (
    "updates",
    "release",
    "peers",
    "linear_rnns",
    "layer",
    "models",
    "commands",
    "long",
    "data",
    "sweeps",
    "growing",
    "differences",
    "gpu",
)

if __name__ == "__main__":
    from benchmarks.timing import CORES, set_cpu_affinity

    print(f"{platform.platform()}, {len(CORES)} cores, Python {platform.python_version()}\n")
    for name in sys.argv[1:] or BENCHMARKS:
        if name not in BENCHMARKS:
            sys.exit(f"Unknown benchmark '{name}'. Choose from: {', '.join(BENCHMARKS)}")
        set_cpu_affinity(single_core=name not in ("sweeps", "gpu"))
        for table in import_module(f"benchmarks.{name}").run_benchmark():
            print(table.markdown(), flush=True)
