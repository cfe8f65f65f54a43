"""The record of a constraint that was applied to a clip, with its error."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from hhi_core.settings import parse_settings


@dataclass(frozen=True)
class ConstraintReport:
    """A constraint of a clip and how closely the clip meets it."""

    constraint: dict[str, Any]
    """The constraint as in a constraints file. A keyframe has its body joints' `positions` in place of a file."""
    error: float
    """The largest error over the constrained frames, in metres. For a pose, a frame's error is the joints' mean."""
    stage_errors: dict[str, float] = field(default_factory=dict)
    """The same error after each stage before the solver, in order."""
    heading_error: float | None = None
    """The largest error of a path's headings, in degrees."""


def reports_to_json(reports: Sequence[ConstraintReport]) -> str:
    """Serialize `reports` as a JSON list."""
    return json.dumps([asdict(report) for report in reports])


def parse_reports(text: str) -> tuple[ConstraintReport, ...]:
    """Invert `reports_to_json`. An empty `text` gives no reports, and a malformed one raises `ValueError`."""
    return parse_settings(tuple[ConstraintReport, ...], json.loads(text)) if text else ()
