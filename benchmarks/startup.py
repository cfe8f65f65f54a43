"""Time whole commands against `python -c "import torch"` on an idle machine, and against one thread on a busy one.

uv run benchmarks/startup.py [PATTERN...] [--repeats N] [--json]

Every time is the wall time of a new process. On the busy machine, spinning processes occupy half of the cores.
"""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tyro
from support.scale_inputs import write_clips, write_long_carry

from hhi_core.markdown import format_markdown_table
from hhi_core.settings import require
from hhi_core.terminal import JsonFlag, print_diagnostic, print_result, run_script

Row = dict[str, Any]

BASELINE_NAME = "import torch"
ARGUMENTS_BY_NAME = {
    "dhvae sample": '-m dhvae sample "two people shake hands" -o out.html',
    "intercmdm sample": '-m intercmdm sample "two people shake hands" -o out.html',
    "interact-hoi sample": '-m interact_hoi sample "lift the box, carry it and put it down" --object box -o out.glb',
    "interact-hoi correct, 2 s": "-m interact_hoi correct ../carry.npz -o out.npz",
    "dhvae train, 10 VAE steps": "-m dhvae train --data ../pairs --stage vae --steps 10 --batch-size 16 -o out",
}
"""The arguments of the Python interpreter. The working directory is a subdirectory of the inputs' directory."""
THREAD_COUNT_VARIABLES = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "IGL_NUM_THREADS"
# The process exits at the end of its standard input, so it cannot outlive the benchmark.
BUSY_SCRIPT = """
import os, sys, threading
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0))).start()
while True: pass
"""


@contextmanager
def occupy_cores(core_count: int) -> Generator[None]:
    """Run `core_count` spinning processes for the duration of the block."""
    with ExitStack() as stack:
        for _ in range(core_count):
            stack.enter_context(subprocess.Popen([sys.executable, "-c", BUSY_SCRIPT], stdin=subprocess.PIPE))
        yield


def time_process(arguments: str, inputs_directory: Path, environment: Mapping[str, str]) -> float:
    """Return the wall time in seconds of the interpreter with `arguments`, in a new working directory."""
    with TemporaryDirectory(dir=inputs_directory) as working_directory:
        start_time = time.perf_counter()
        process = subprocess.run(
            [sys.executable, *shlex.split(arguments)],
            cwd=working_directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - start_time
    require(process.returncode == 0, f"`python {arguments}` failed: {process.stderr[-500:]}")
    print_diagnostic(f"{seconds:.2f} s: python {arguments}")
    return seconds


def measure_commands(names: list[str], repeat_count: int, inputs_directory: Path) -> list[Row]:
    """Return the row of the baseline and of each command in `names`. Each time is the minimum over its runs."""
    environment = {name: value for name, value in os.environ.items() if name not in THREAD_COUNT_VARIABLES}
    environment["HHI_CACHE"] = str(inputs_directory / "cache")
    one_thread_environment = environment | dict.fromkeys(THREAD_COUNT_VARIABLES, "1")
    arguments_by_name = {BASELINE_NAME: '-c "import torch"'} | {name: ARGUMENTS_BY_NAME[name] for name in names}
    rows: dict[str, Row] = {name: {"name": name} for name in arguments_by_name}

    def record_time(name: str, key: str, run_environment: Mapping[str, str]) -> None:
        seconds = time_process(arguments_by_name[name], inputs_directory, run_environment)
        rows[name][key] = min(seconds, rows[name].get(key, seconds))

    # The additional round fills the bytecode, file and distance field caches.
    for _ in range(repeat_count + 1):
        for name in rows:
            record_time(name, "idle_seconds", environment)
    with occupy_cores(max(1, (os.process_cpu_count() or 1) // 2)):
        for name in names * repeat_count:
            record_time(name, "busy_seconds", environment)
            record_time(name, "busy_one_thread_seconds", one_thread_environment)
    return list(rows.values())


def format_table(rows: list[Row]) -> str:
    """Return `rows`, of which the first is the baseline, as a Markdown table."""
    header = [
        "Command",
        "Idle (s)",
        "Ratio to importing torch",
        "Busy (s)",
        "Busy, one thread (s)",
        "Ratio to one thread",
    ]
    cell_rows = []
    for row in rows:
        cell_values = [row["idle_seconds"], row["idle_seconds"] / rows[0]["idle_seconds"]]
        if "busy_seconds" in row:
            busy_seconds, one_thread_seconds = row["busy_seconds"], row["busy_one_thread_seconds"]
            cell_values += [busy_seconds, one_thread_seconds, busy_seconds / one_thread_seconds]
        cell_rows.append([row["name"], *(f"{cell_value:.2f}" for cell_value in cell_values)])
    return format_markdown_table(header, cell_rows)


def main(patterns: tyro.conf.Positional[tuple[str, ...]] = (), repeats: int = 1, as_json: JsonFlag = False) -> None:
    """Run the selected commands and print their times.

    Args:
        patterns: Run only the commands whose names match one of these regular expressions.
        repeats: The number of runs of each command in each condition, after one warm-up run.
    """
    names = [
        name for name in ARGUMENTS_BY_NAME if not patterns or any(re.search(pattern, name) for pattern in patterns)
    ]
    require(bool(names), f"no command matches {' or '.join(patterns)}; the names are {'; '.join(ARGUMENTS_BY_NAME)}")
    require(repeats >= 1, f"--repeats must be at least 1, not {repeats}")
    with TemporaryDirectory() as temporary_directory:
        inputs_directory = Path(temporary_directory)
        write_long_carry(inputs_directory, 2, "carry.npz")
        write_clips(inputs_directory, 20, "pairs")
        rows = measure_commands(names, repeats, inputs_directory)
    print_result(rows, format_table(rows), as_json)


if __name__ == "__main__":
    run_script(main, __doc__)
