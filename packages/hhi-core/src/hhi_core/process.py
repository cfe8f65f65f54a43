"""Process-wide settings of the command-line programs. Library code must not apply them."""

import atexit
import gc
import os
import sys

# By default, an idle worker thread spins for milliseconds. If another process occupies a core, the spinning thread
# takes CPU time from the thread that it waits for, and two threads are slower than one.
_THREAD_POOL_DEFAULTS = {
    "OMP_WAIT_POLICY": "passive",
    # The base-2 logarithm of the cycles for which NumPy's and SciPy's BLAS threads spin. 4 is the minimum.
    "OPENBLAS_THREAD_TIMEOUT": "4",
}


def _exclude_imports_from_garbage_collection() -> None:
    """Freeze the objects that survive a collection during an import, and all objects at exit.

    torch and SciPy create several hundred thousand permanent objects, which every full collection would traverse.
    Collections that follow no new import are unchanged, so the memory of a long run does not grow.
    """
    previous_module_count = 0

    def freeze_after_import(phase: str, _: object) -> None:
        nonlocal previous_module_count
        if phase == "stop" and len(sys.modules) != previous_module_count:
            previous_module_count = len(sys.modules)
            gc.freeze()

    gc.callbacks.append(freeze_after_import)
    atexit.register(gc.freeze)
    atexit.register(gc.callbacks.remove, freeze_after_import)


def configure_cli_process() -> None:
    """Set the thread pools' wait policy, unless the environment defines it, and reduce garbage collection time.

    The thread pools read their variables when they are loaded. A process that has already imported torch belongs to
    another program, which calls the command's `main`, and is left unchanged.
    """
    if "torch" in sys.modules:
        return
    for name, default_value in _THREAD_POOL_DEFAULTS.items():
        os.environ.setdefault(name, default_value)
    _exclude_imports_from_garbage_collection()
