"""Shared command-line flags and output: results go to stdout; progress, warnings and errors go to stderr."""

import json
import sys
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, make_dataclass
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from hhi_core.errors import InputError
from hhi_core.process import configure_cli_process
from hhi_core.settings import flatten_dict

if TYPE_CHECKING:
    from rich.progress import Progress

__all__ = [
    "BodyFileFlag",
    "DeviceFlag",
    "JsonFlag",
    "OptionalOutputFlag",
    "OutputFlag",
    "OverwriteFlag",
    "SettingsFlag",
    "make_progress_bars",
    "print_diagnostic",
    "print_result",
    "print_settings",
    "run_cli",
]

OutputFlag = Annotated[Path, tyro.conf.arg(aliases=["-o"])]
OptionalOutputFlag = Annotated[Path | None, tyro.conf.arg(aliases=["-o"])]
DeviceFlag = Annotated[str | None, tyro.conf.arg(metavar="cpu|cuda", help="By default CUDA if it is available.")]
BodyFileFlag = Annotated[
    Path | None,
    tyro.conf.arg(help="Your SMPL, SMPL-H or SMPL-X file, or a directory of them; by default the open body."),
]
SettingsFlag = Annotated[tuple[str, ...], tyro.conf.arg(name="set", metavar="NAME=VALUE ...")]
OverwriteFlag = Annotated[
    bool,
    tyro.conf.arg(help="Replace files under names derived from -o, such as NAME_a.bvh, and an earlier numbered set."),
]
JsonFlag = Annotated[bool, tyro.conf.arg(name="json", help="Print the result as JSON.")]
_FLAG_STYLE = (tyro.conf.FlagCreatePairsOff,)
COMMAND_LINE: ContextVar[tuple[str, ...]] = ContextVar("command_line", default=())
"""The program name and the arguments of the command that `run_cli` is running."""


def print_diagnostic(message: object) -> None:
    """Print `message` to standard error as a single line."""
    print(" ".join(str(message).split()), file=sys.stderr)


def print_result(json_value: Any, text: str, as_json: bool) -> None:
    """Print `json_value` as JSON if `as_json` is true, and otherwise print `text`."""
    print(json.dumps(json_value, default=str) if as_json else text)


def print_settings(config: Any, as_json: bool) -> None:
    """Print every setting of `config`, as JSON or in the `name=value` syntax of `--set`."""
    setting_values = flatten_dict(asdict(config))
    lines = [
        f"{name}={','.join(map(str, setting_value)) if isinstance(setting_value, tuple) else setting_value}"
        for name, setting_value in setting_values.items()
    ]
    print_result(setting_values, "\n".join(lines), as_json)


def print_training_summary(
    checkpoint_directory: Path, losses_by_stage: dict[str, dict[str, float]], as_json: bool
) -> None:
    """Print each stage's final losses and `checkpoint_directory`. Only the main process has losses and prints."""
    lines = [
        f"{stage}: " + ", ".join(f"{key} {losses[key]:.4f}" for key in ("train/loss", "val/loss") if key in losses)
        for stage, losses in losses_by_stage.items()
    ]
    for losses in losses_by_stage.values():
        best_values = [
            f"{key.removeprefix('best/')} {loss_value:.7g}"
            for key, loss_value in losses.items()
            if key.startswith("best/")
        ]
        lines += [f"{checkpoint_directory / 'best'}: {', '.join(best_values)}"] if best_values else []
    if any(losses_by_stage.values()):
        print_result(
            {"checkpoint": checkpoint_directory, **losses_by_stage},
            "\n".join([*lines, str(checkpoint_directory)]),
            as_json,
        )


def make_progress_bars(*, is_enabled: bool = True) -> "Progress":
    """Return a Rich progress display on standard error, which is hidden unless `is_enabled` is true."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=Console(stderr=True), disable=not is_enabled, redirect_stdout=False)


@contextmanager
def handle_cli_errors() -> Generator[None]:
    """Print warnings and input errors as single lines without a traceback, and exit with a nonzero code on error."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print_diagnostic(f"warning: {message}")  # ty: ignore[invalid-assignment]
        try:
            yield
        except (InputError, OSError) as error:
            print_diagnostic(f"error: {error}")
            sys.exit(1)
        except MemoryError:
            print_diagnostic("error: out of memory; give a shorter clip or a smaller batch")
            sys.exit(1)
        except KeyboardInterrupt as interrupt:
            print_diagnostic(str(interrupt) or "interrupted")
            sys.exit(130)


def run_cli(program: str, description: str, commands: Sequence[FunctionType]) -> None:
    """Parse the command line and run the selected function of `commands`."""
    configure_cli_process()
    if sys.argv[1:] == ["--version"]:
        from importlib.metadata import version

        return print(program, version("hhi-core"))
    description += " --version prints the version."
    commands_by_name: dict[str, Callable[..., object]] = {
        command.__name__.replace("_", "-"): command for command in commands
    }
    if sys.argv[1:] in (["-h"], ["--help"]):
        # The overview shows only docstrings. tyro checks a function, but not a class, with typeguard, which is slow to
        # import.
        commands_by_name = {
            name: make_dataclass("Command", (), namespace={"__doc__": command.__doc__})
            for name, command in commands_by_name.items()
        }
    with handle_cli_errors(), COMMAND_LINE.set((program, *sys.argv[1:])):
        tyro.extras.subcommand_cli_from_dict(
            commands_by_name, prog=program, description=description, config=_FLAG_STYLE
        )


def run_script(main: Callable[..., None], description: str | None) -> None:
    """Parse the command line and run `main`, for a program without subcommands."""
    with handle_cli_errors():
        tyro.cli(main, description=description, config=_FLAG_STYLE)
