"""Locate a model's files in a local directory or the Hugging Face cache, or download them."""

import re
import shlex
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from hhi_core.errors import InputError

# The HTTP client passes its timeout to epoll, which raises OverflowError above 2**31 milliseconds.
_MAX_TIMEOUT_SECONDS = 2**31 // 1000


def is_hub_id(name: str) -> bool:
    """Return whether `name` has the form owner/name."""
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


def _list_missing_files(directory: Path, required_files: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    return [file_names for file_names in required_files if not any((directory / name).is_file() for name in file_names)]


def _read_cached_snapshot_path(repo_id: str) -> Path:
    """Return the cache's snapshot directory for the main branch of `repo_id`, or raise `OSError` if it has none."""
    from huggingface_hub import constants

    repo_directory = Path(constants.HF_HUB_CACHE, f"models--{repo_id.replace('/', '--')}")
    return repo_directory / "snapshots" / (repo_directory / "refs" / constants.DEFAULT_REVISION).read_text()


def _describe_error(error: Exception) -> str:
    """Return the cause of a failed request. An HTTP client's message is omitted, as it can quote the token."""
    return getattr(error, "strerror", None) or type(error).__name__


def _update_snapshot(repo_id: str, role: str, patterns: list[str], cached_directory: Path) -> Path:
    """Return the snapshot of the latest revision of `repo_id`, or `cached_directory` with a warning if that fails."""
    from huggingface_hub import HfApi, constants, snapshot_download

    if constants.HF_HUB_OFFLINE:
        return cached_directory
    try:
        # `snapshot_download` sends this request without a timeout.
        revision = HfApi().model_info(repo_id, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
        if revision == cached_directory.name:
            return cached_directory
        # A download by branch moves the cache's reference first, so its failure would leave no loadable revision.
        snapshot_download(repo_id, revision=revision, allow_patterns=patterns)
        return Path(snapshot_download(repo_id, allow_patterns=patterns))
    except Exception as error:  # Hub, OS and HTTP client errors have no common base class.
        warnings.warn(
            f"cannot update the {role} {repo_id} ({_describe_error(error)}), so the cached revision "
            f"{cached_directory.name[:7]} is used; set HF_HUB_OFFLINE=1 to skip the update",
            stacklevel=2,
        )
        return cached_directory


def resolve_model_directory(
    name: str | Path,
    role: str,
    patterns: list[str],
    *required_files: str | tuple[str, ...],
    should_update: bool = False,
    is_complete: Callable[[Path], bool] | None = None,
) -> Path:
    """Return the directory of a model, downloading the files that match `patterns` unless they are cached.

    Each of `required_files` is a file name, or a tuple of which one must exist. The cache is used only if it has them
    all, because another program may have downloaded part of the model. `role` names the model in error messages.
    With `should_update`, a cached model is replaced by the Hub's latest revision, if the Hub can be reached.
    A cached snapshot for which `is_complete` is true is returned without importing the Hub client, which is slow.
    """
    required_alternatives = [
        (file_names,) if isinstance(file_names, str) else file_names for file_names in required_files
    ]
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"the {role} {name} is a file; give the directory that holds config.json and the weights")
    # "runs/typo" is a mistyped path if "runs" exists; a private directory name must not be sent to the hub.
    if isinstance(name, Path) or not is_hub_id(name) or path.parent.is_dir():
        raise InputError(f"the {role} {name} does not exist; give a directory or a Hugging Face id such as owner/name")

    with suppress(OSError, ValueError):
        if is_complete is not None and is_complete(cached_directory := _read_cached_snapshot_path(name)):
            return cached_directory

    from huggingface_hub import constants, snapshot_download

    # The environment variable overrides the `etag_timeout` argument, so the limit is applied to the constant.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)

    with suppress(OSError, ValueError):
        cached_directory = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
        if not _list_missing_files(cached_directory, required_alternatives):
            return _update_snapshot(name, role, patterns, cached_directory) if should_update else cached_directory
    try:
        directory = Path(snapshot_download(name, allow_patterns=patterns))
        # An alternative outside `patterns`, such as weights in an older format, is downloaded only if it is needed.
        if missing_files := _list_missing_files(directory, required_alternatives):
            snapshot_download(
                name, allow_patterns=[file_name for file_names in missing_files for file_name in file_names]
            )
        return directory
    except Exception as error:  # Hub, OS and HTTP client errors have no common base class.
        command = shlex.join(
            ["hf", "download", name, *(argument for pattern in patterns for argument in ("--include", pattern))]
        )
        raise InputError(
            f"the {role} {name} is not a local directory, and downloading it failed ({_describe_error(error)}); "
            f"check the name, or run `{command}` once with a network"
        ) from None
