"""The checkpoint format: a directory with `config.json` and `model.safetensors`. Loading executes no stored code."""

import hashlib
import json
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from hhi_core.checkpoints.hub import resolve_model_directory
from hhi_core.checkpoints.migrations import CHECKPOINT_VERSION, migrate_tensors, order_fingerprint_tensors
from hhi_core.errors import InputError
from hhi_core.files import read_text, replace_atomically, write_json
from hhi_core.settings import parse_settings

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
TEXT_ENCODER_DIRECTORY = "text_encoder"
"""The subdirectory of a checkpoint that holds its bundled text encoder, if it has one."""
BEST_DIRECTORY = "best"
"""The subdirectory of a run that holds the checkpoint with the best validation score."""
CHECKPOINT_PATTERNS = [CONFIG_FILE, WEIGHTS_FILE, f"{TEXT_ENCODER_DIRECTORY}/*"]


@dataclass(frozen=True)
class TrainingData:
    """The name, licence and content hashes of a model's training data."""

    name: str
    licence: str
    sha256: str | None = None
    """The content hash of the training split."""
    clips: str = field(default="", repr=False)
    """The packed digests of all training clips, including those of pretraining. Empty if unknown."""


@dataclass(frozen=True)
class Checkpoint:
    """The metadata and tensors read from a checkpoint directory."""

    directory: Path
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def write_checkpoint(
    directory: Path,
    model_name: str,
    metadata: Any,
    tensors: Mapping[str, Tensor],
    *,
    is_half_precision: bool = False,
    text_encoder_directory: Path | None = None,
) -> None:
    """Write the dataclass `metadata` and `tensors` to `directory` as a checkpoint of the model `model_name`.

    With `is_half_precision`, all tensors but the normalization statistics are float16. `text_encoder_directory` is
    copied into the checkpoint, unless that already has a text encoder.
    """
    tensors = {
        name: tensor.half() if is_half_precision and "normalizer." not in name else tensor
        for name, tensor in tensors.items()
    }
    directory.mkdir(parents=True, exist_ok=True)
    if text_encoder_directory is not None and not (directory / TEXT_ENCODER_DIRECTORY).is_dir():
        temporary_directory = shutil.copytree(text_encoder_directory, directory / ".partial", dirs_exist_ok=True)
        temporary_directory.rename(directory / TEXT_ENCODER_DIRECTORY)
    header = {"format_version": CHECKPOINT_VERSION, "model": model_name, **asdict(metadata)}
    with replace_atomically(directory / WEIGHTS_FILE) as temporary_weights_path:
        temporary_weights_path.write_bytes(
            safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})
        )
        # The config is replaced before the weights. A later stage's config is also valid for an earlier stage's
        # weights, so a process killed between the two replacements leaves a loadable checkpoint.
        write_json(directory / CONFIG_FILE, header)


def resolve_checkpoint_directory(name: str | Path, role: str = "checkpoint") -> Path:
    """Return the directory of `name`, a directory or a Hugging Face model id. `role` names it in error messages."""
    return resolve_model_directory(name, role, CHECKPOINT_PATTERNS, WEIGHTS_FILE, should_update=True)


def get_checkpoint_name(path: str | Path) -> str:
    """Return the last component of `path`, or "RUN/best" for the best checkpoint of the run directory RUN."""
    directory = Path(path).resolve()
    return f"{directory.parent.name}/{directory.name}" if directory.name == BEST_DIRECTORY else directory.name


def read_model_name(directory: Path) -> str | None:
    """Return the name of the model whose checkpoint is in `directory`, or None if there is no readable checkpoint."""
    try:
        header = json.loads(read_text(directory / CONFIG_FILE))
        return header["model"] if "format_version" in header else None
    except OSError, ValueError, LookupError, TypeError:
        return None


def read_checkpoint(name: str | Path, model_name: str) -> Checkpoint:
    """Read a checkpoint of the model `model_name` from `name`, a directory or a Hugging Face model id."""
    directory = resolve_checkpoint_directory(name)
    for file_name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (directory / file_name).is_file():
            raise InputError(
                f"{name} is not a checkpoint: it has no {file_name}; give a directory that {model_name} wrote"
            )
    try:
        metadata = json.loads(read_text(directory / CONFIG_FILE))
        if not isinstance(metadata, dict) or not isinstance(version := metadata.pop("format_version", None), int):
            raise InputError(f"{name} is another library's checkpoint; give a directory that {model_name} wrote")
        if version > CHECKPOINT_VERSION:
            raise InputError(f"the checkpoint {name} has format version {version}, newer than this release; upgrade")
        if (stored_model_name := metadata.pop("model", None)) != model_name:
            raise InputError(
                f"{name} is a checkpoint of {stored_model_name}, not of {model_name}; "
                f"give a directory that {model_name} wrote"
            )
        return Checkpoint(directory, metadata, migrate_tensors(safetensors.torch.load_file(directory / WEIGHTS_FILE)))
    except (json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise InputError(f"the checkpoint {name} is damaged ({error}); copy or download it again") from None


def read_training_data(directory: Path) -> TrainingData | None:
    """Return the training data recorded in the checkpoint in `directory`.

    A missing or damaged checkpoint gives None, because resuming the run rewrites it.
    """
    try:
        return parse_settings(TrainingData, json.loads(read_text(directory / CONFIG_FILE))["training_data"])
    except OSError, ValueError, LookupError, TypeError:
        return None


def compute_fingerprint(module: nn.Module, settings: object = "") -> str:
    """Return the SHA-256 of the weights of `module` and of any `settings` that also determine its output."""
    digest = hashlib.sha256(str(settings).encode())
    for tensor in order_fingerprint_tensors(module.state_dict()):
        # NumPy has no bfloat16.
        digest.update((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy().tobytes())
    return digest.hexdigest()


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], source_name: object) -> None:
    """Copy `tensors` into `module`, which may be on the meta device, converting them to its dtypes.

    Materialized weights keep their device. A missing, unknown, misshapen or non-finite tensor raises an `InputError`
    that names the tensor and `source_name`.
    """
    expected_tensors = module.state_dict()
    mismatches = [f"lacks the tensor {name}" for name in expected_tensors if name not in tensors]
    for name, tensor in tensors.items():
        if name not in expected_tensors:
            mismatches.append(f"has the unknown tensor {name}")
        elif tensor.shape != expected_tensors[name].shape and (tensor.numel() or expected_tensors[name].numel()):
            mismatches.append(f"has {name} of shape {list(tensor.shape)}, not {list(expected_tensors[name].shape)}")
        elif not tensor.sum(dtype=expected_tensors[name].dtype).isfinite():
            mismatches.append(f"has NaN or infinity in {name}")
    if mismatches:
        count_suffix = f" ({len(mismatches) - 1} more mismatches)" if len(mismatches) > 1 else ""
        raise InputError(f"{source_name} {mismatches[0]}{count_suffix}; it is incomplete or belongs to another model")
    converted_tensors = {
        name: tensors[name]
        .to(None if expected.is_meta else expected.device, expected.dtype, copy=True)
        .reshape(expected.shape)
        for name, expected in expected_tensors.items()
    }
    module.load_state_dict(converted_tensors, assign=True)


def _has_unstored_meta_tensors(module: nn.Module) -> bool:
    """Return whether `module` has meta tensors outside its state dict: non-persistent buffers or plain attributes."""
    stored_names = module.state_dict().keys()
    candidate_values = [buffer for name, buffer in module.named_buffers() if name not in stored_names]
    candidate_values += [
        attribute_value for submodule in module.modules() for attribute_value in vars(submodule).values()
    ]
    return any(isinstance(attribute_value, Tensor) and attribute_value.is_meta for attribute_value in candidate_values)


def load_model[Metadata, Module: nn.Module](
    name: str | Path,
    model_name: str,
    metadata_type: type[Metadata],
    build_module: Callable[[Metadata, Collection[str]], Module],
    *,
    is_starter: bool = False,
) -> tuple[Module, Path | None]:
    """Load the checkpoint `name`, and return the module in eval mode and its bundled text encoder directory, if any.

    `build_module` receives the parsed metadata and the stored tensor names, and runs on the meta device. If the module
    has tensors that no checkpoint stores, it is built again on the CPU. With `is_starter`, it is built only on the
    CPU: a starter is small and trusted, and the meta kernels import SymPy, which takes longer than its initialization.
    """
    checkpoint = read_checkpoint(name, model_name)
    try:
        metadata = parse_settings(metadata_type, checkpoint.metadata)
    except InputError as error:
        raise InputError(f"the checkpoint {name} has an invalid config.json ({error}); restore it") from None
    module = None
    if not is_starter:
        with torch.device("meta"):
            module = build_module(metadata, checkpoint.tensors.keys())
    if module is None or _has_unstored_meta_tensors(module):
        with torch.random.fork_rng(devices=[]):
            module = build_module(metadata, checkpoint.tensors.keys())
    load_weights(module, checkpoint.tensors, f"the checkpoint {name}")
    encoder_directory = checkpoint.directory / TEXT_ENCODER_DIRECTORY
    return module.eval(), encoder_directory if encoder_directory.is_dir() else None
