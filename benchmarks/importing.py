"""The time of `import tilewright`, as a median over new processes."""

import statistics
import subprocess
import sys

CODE = "from time import perf_counter as now; t = now(); import tilewright; print(now() - t)"

if __name__ == "__main__":
    times = [float(subprocess.check_output([sys.executable, "-c", CODE])) for _ in range(21)]
    print(f"import tilewright: {1e3 * statistics.median(times):.0f} ms")
