from .commands import main
from .constraint_flags import ConstraintsFlag, read_constraints
from .editing import build_editing_commands
from .flags import DEFAULT_CHARACTER_OPTIONS, DEFAULT_READ_OPTIONS, CharacterFlags, InputFiles, ReadFlags, WriteOptions
from .model_flags import (
    DEFAULT_EXPORT_OPTIONS,
    AllowNearestFlag,
    CheckpointFlag,
    ExportFlags,
    ListPromptsFlag,
    PrecisionFlag,
    print_prompts,
    print_provenance,
    read_prompts,
)
from .train import ModelRunOptions, ReportToFlag, RunOptions, TrainingFlags

__all__ = [
    "DEFAULT_CHARACTER_OPTIONS",
    "DEFAULT_EXPORT_OPTIONS",
    "DEFAULT_READ_OPTIONS",
    "AllowNearestFlag",
    "CharacterFlags",
    "CheckpointFlag",
    "ConstraintsFlag",
    "ExportFlags",
    "InputFiles",
    "ListPromptsFlag",
    "ModelRunOptions",
    "PrecisionFlag",
    "ReadFlags",
    "ReportToFlag",
    "RunOptions",
    "TrainingFlags",
    "WriteOptions",
    "build_editing_commands",
    "main",
    "print_prompts",
    "print_provenance",
    "read_constraints",
    "read_prompts",
]
