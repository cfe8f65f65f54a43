"""The `--constraints` flag and the errors that commands report. Importing this module loads no numerical library."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

if TYPE_CHECKING:
    from hhi_core.constraints import Constraint
    from hhi_core.motion import Motion

_ARGUMENT = tyro.conf.arg(
    metavar="FILE", help="A JSON list of root paths, joint targets, contacts, keyframes and loops, or Kimodo's file."
)
ConstraintsFlag = Annotated[Path | None, _ARGUMENT]
RequiredConstraintsFlag = Annotated[Path, _ARGUMENT]


def read_constraints(path: Path | None) -> "tuple[list[Constraint], list[Path]]":
    """Return the constraints in the file at `path`, and the files that they come from. None gives empty lists."""
    if path is None:
        return [], []
    from hhi_core.constraints.loading import list_input_files, load_constraints

    return load_constraints(path), list_input_files(path)


def summarize_constraints(motion: "Motion") -> list[dict[str, Any]]:
    """Return the type and the errors of each constraint of `motion`, for `--json`."""
    return [
        {
            "type": report.constraint.get("type"),
            "error_m": report.error,
            "stage_errors_m": report.stage_errors,
            "heading_error_degrees": report.heading_error,
        }
        for report in motion.constraint_reports
    ]


def format_constraint_errors(motion: "Motion") -> list[str]:
    """Return a line for each constraint of `motion`, with its final error and that after each earlier stage."""
    lines = []
    for index, report in enumerate(motion.constraint_reports):
        heading_text = "" if report.heading_error is None else f" and {report.heading_error:.1f} degrees"
        stage_text = ", ".join(f"{100 * error:.1f} cm after {stage}" for stage, error in report.stage_errors.items())
        label = f"constraint {index} ({report.constraint.get('type')})"
        lines.append(f"{label}: {100 * report.error:.1f} cm{heading_text} ({stage_text})")
    return lines
