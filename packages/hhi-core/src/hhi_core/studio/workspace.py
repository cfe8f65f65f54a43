"""The studio's directory: the uploaded files, the chosen characters, and one subdirectory for each result."""

import hashlib
import json
import re
import shutil
import threading
import warnings
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path

from hhi_core.errors import InputError
from hhi_core.files import read_text, replace_atomically, write_json
from hhi_core.settings import parse_settings, require
from hhi_core.studio.recipe import Recipe
from hhi_core.viewer.file_names import text_to_file_stem

MAX_UPLOAD_MEGABYTES = 100
MAX_STORED_UPLOAD_MEGABYTES = 2000
_UPLOAD_ID_PATTERN = re.compile(r"[0-9a-f]{12}/[a-z0-9-]+\.[a-z]+")


@dataclass(frozen=True)
class Result:
    """The record of a generated clip."""

    recipe: Recipe
    loading_options: dict[str, str | None]
    batch_id: str
    """The id of the first result of the request that generated it."""
    caption: str
    seconds: float
    person_count: int
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cast:
    """The upload ids of the characters on which results are shown and exported, and of their bone mapping."""

    characters: tuple[str, ...] = ()
    mapping: str | None = None


def _read_record[Record](record_type: type[Record], path: Path) -> Record | None:
    """Return the JSON file `path` as a `record_type`, or warn and return None if it is invalid."""
    try:
        return parse_settings(record_type, json.loads(read_text(path)))
    except (ValueError, RecursionError) as error:
        warnings.warn(f"{path} is ignored, because it is damaged: {error}", stacklevel=2)
        return None


class Workspace:
    """The files of the studio in `directory`, which is created at the first write. The methods are thread-safe."""

    def __init__(self, directory: Path) -> None:
        require(directory.is_dir() or not directory.exists(), f"{directory} is not a directory; choose another")
        self.directory = directory.resolve()
        self._lock = threading.Lock()
        self.results = {
            path.parent.name: result
            for path in sorted(self.directory.glob("results/*/result.json"))
            if (result := _read_record(Result, path))
        }
        """The results by id, oldest first. The dictionary is replaced on each change, so it is safe to iterate."""
        self._cast_path = self.directory / "cast.json"
        self.cast = (self._cast_path.is_file() and _read_record(Cast, self._cast_path)) or Cast()

    def get_result_directory(self, result_id: str) -> Path:
        """Return the directory of `result_id`, which must be a key of `results` or come from `create_result_id`."""
        return self.directory / "results" / result_id

    def create_result_id(self) -> str:
        """Create the empty directory of a new result, and return its id."""
        result_id = datetime.now().strftime("%Y%m%d-%H%M%S-%f")
        self.get_result_directory(result_id).mkdir(parents=True)
        return result_id

    def get_result(self, result_id: str) -> Result:
        """Return the result `result_id`, or raise `InputError`."""
        if (result := self.results.get(result_id)) is None:
            raise InputError("that result does not exist; it may have been deleted in another tab")
        return result

    def add_result(self, result_id: str, result: Result) -> None:
        """Write the record of a result whose other files are complete."""
        write_json(self.get_result_directory(result_id) / "result.json", asdict(result))
        with self._lock:
            self.results = self.results | {result_id: result}

    def delete_result(self, result_id: str) -> None:
        """Delete the files of the complete or incomplete result `result_id`."""
        with self._lock:
            self.results = {other_id: result for other_id, result in self.results.items() if other_id != result_id}
        shutil.rmtree(self.get_result_directory(result_id), ignore_errors=True)

    def set_cast(self, cast: Cast) -> None:
        """Store `cast`."""
        with self._lock:
            write_json(self._cast_path, asdict(cast))
            self.cast = cast

    def add_upload(self, file_name: str, content: bytes) -> str:
        """Store `content` under a sanitized `file_name`, whose suffix is already validated, and return its id."""
        path = Path(file_name)
        upload_id = f"{hashlib.sha256(content).hexdigest()[:12]}/{text_to_file_stem(path.stem)}{path.suffix.lower()}"
        uploads_directory = self.directory / "uploads"
        upload_path = uploads_directory / upload_id
        with self._lock:
            if upload_path.is_file():
                return upload_id
            stored_byte_count = sum(file.stat().st_size for file in uploads_directory.glob("*/*"))
            require(
                stored_byte_count + len(content) <= MAX_STORED_UPLOAD_MEGABYTES * 2**20,
                f"the uploads would exceed {MAX_STORED_UPLOAD_MEGABYTES} MB; delete some from {uploads_directory}",
            )
            upload_path.parent.mkdir(parents=True, exist_ok=True)
            with replace_atomically(upload_path) as temporary_path:
                temporary_path.write_bytes(content)
        return upload_id

    def get_upload_path(self, upload_id: str) -> Path:
        """Return the path of `upload_id`, which may have been deleted. Raise `InputError` if the id is malformed."""
        require(bool(_UPLOAD_ID_PATTERN.fullmatch(upload_id)), f"{upload_id[:80]!r} is not an upload; add the file")
        return self.directory / "uploads" / upload_id
