"""The studio's operations on its workspace and worker, independent of HTTP."""

import threading
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Literal, get_args

from hhi_core.errors import InputError
from hhi_core.files import write_json
from hhi_core.settings import require
from hhi_core.studio import tasks
from hhi_core.studio.models import StudioModel, discover_models
from hhi_core.studio.recipe import Recipe, SampleCall
from hhi_core.studio.tasks import MOTION_FILE, CharacterFiles
from hhi_core.studio.worker import Activity, Worker
from hhi_core.studio.workspace import Cast, Result, Workspace
from hhi_core.viewer.file_names import text_to_file_stem

ExportFormat = Literal["glb", "bvh", "mp4", "npz", "vrma"]
MAX_SEED_COUNT = 16
MAX_CHARACTER_COUNT = 2
_CONSTRAINTS_FILE = "constraints.json"
_CACHED_SCENE_COUNT = 16


class StudioSession:
    """The state of one run of the studio, which all its tabs share. The methods are thread-safe."""

    def __init__(self, directory: Path, checkpoints: dict[str, str], device: str | None) -> None:
        """`checkpoints` maps a model's command name to the checkpoint that replaces its starter."""
        self.models = discover_models()
        require(bool(self.models), "no model is installed; install dhvae, intercmdm or interact-hoi")
        self._checkpoints = {}
        for program, checkpoint in checkpoints.items():
            self._get_model(program)
            # An absolute path keeps the displayed command valid in any working directory.
            self._checkpoints[program] = str(Path(checkpoint).resolve()) if Path(checkpoint).is_dir() else checkpoint
        self._device = device
        self.workspace = Workspace(directory)
        self.worker = Worker()
        self.message = ""
        """The error that ended the last generation, or the warnings of the last export."""
        self.generation_lock = threading.Lock()
        self._example_prompts: dict[str, list[str]] = {}
        self._pack_scene = lru_cache(_CACHED_SCENE_COUNT)(self._compute_scene)

    def _get_model(self, program: str) -> StudioModel:
        require(program in self.models, f"there is no model {program[:40]!r}; give one of {', '.join(self.models)}")
        return self.models[program]

    def _get_loading_options(self, program: str) -> dict[str, str | None]:
        return {"checkpoint": self._checkpoints.get(program), "device": self._device}

    def list_example_prompts(self, program: str) -> list[str]:
        """Return the prompts that the model `program` suggests. The first call loads the model."""
        if program not in self._example_prompts:
            with self.worker.start_activity() as activity:
                self._example_prompts[program] = self._load_model(activity, program)
        return self._example_prompts[program]

    def _load_model(self, activity: Activity, program: str) -> list[str]:
        label = f"Loading {self._get_model(program).title}"
        return activity.run_task(label, tasks.list_example_prompts, program, self._get_loading_options(program))

    def _build_call(self, result_id: str, recipe: Recipe, loading_options: dict[str, str | None]) -> SampleCall:
        object_source = recipe.object
        if object_source is not None and "/" in object_source:
            object_source = str(self.workspace.get_upload_path(object_source))
        constraints_path = self.workspace.get_result_directory(result_id) / _CONSTRAINTS_FILE
        return SampleCall.from_recipe(recipe, loading_options, object_source, constraints_path)

    def start_generation(self, recipe: Recipe, seed_count: int) -> None:
        """Validate `recipe`, and generate it with `seed_count` consecutive seeds on a background thread."""
        model = self._get_model(recipe.model)
        require(1 <= seed_count <= MAX_SEED_COUNT, f"give from 1 to {MAX_SEED_COUNT} seeds, not {seed_count}")
        require(len(recipe.prompts) == 1 or model.has_rollout, f"{model.title} takes one prompt; remove the others")
        if model.built_in_objects and recipe.object not in model.built_in_objects:
            self.workspace.get_upload_path(recipe.object or "")
        has_object_options = any((recipe.object, recipe.mesh_unit, recipe.mesh_up))
        require(bool(model.built_in_objects) or not has_object_options, f"{model.title} takes no object; omit it")
        recipes = [replace(recipe, seed=recipe.seed + seed_offset) for seed_offset in range(seed_count)]
        require(self.generation_lock.acquire(blocking=False), "a generation is running; wait for it, or cancel it")
        self.message = ""
        threading.Thread(target=self._generate_results, args=(recipes,), daemon=True).start()

    def _generate_results(self, recipes: list[Recipe]) -> None:
        try:
            with self.worker.start_activity(1 + 2 * len(recipes)) as activity:
                self._load_model(activity, recipes[0].model)
                batch_id = None
                for index, recipe in enumerate(recipes):
                    label = f"seed {recipe.seed} ({index + 1} of {len(recipes)})"
                    batch_id = self._generate_result(activity, label, recipe, batch_id).batch_id
        except (InputError, OSError) as error:
            self.message = str(error)
        except Exception as error:
            self.message = f"{error!r}; the terminal has the traceback"
            raise
        finally:
            self.generation_lock.release()

    def _generate_result(self, activity: Activity, label: str, recipe: Recipe, batch_id: str | None) -> Result:
        result_id = self.workspace.create_result_id()
        directory = self.workspace.get_result_directory(result_id)
        try:
            if recipe.constraints:
                write_json(directory / _CONSTRAINTS_FILE, recipe.build_constraint_dicts())
            call = self._build_call(result_id, recipe, self._get_loading_options(recipe.model))
            activity.warnings = []
            motion = activity.run_task(f"Generating {label}", tasks.generate_clip, call)
            activity.run_task(f"Refining {label}", tasks.store_clip, motion, directory, self._device)
            result = Result(
                recipe,
                call.loading_options,
                batch_id or result_id,
                ", then ".join(motion.captions),
                motion.seconds,
                motion.num_people,
                tuple(dict.fromkeys(activity.warnings)),
            )
            self.workspace.add_result(result_id, result)
        except BaseException:
            self.workspace.delete_result(result_id)
            raise
        return result

    def _get_character_files(self, cast: Cast, person_count: int) -> CharacterFiles:
        characters = tuple(map(self.workspace.get_upload_path, cast.characters[:person_count]))
        return CharacterFiles(
            characters, self.workspace.get_upload_path(cast.mapping) if cast.mapping and characters else None
        )

    def set_cast(self, cast: Cast) -> None:
        """Load the characters of `cast`, and store it if they are valid."""
        require(len(cast.characters) <= MAX_CHARACTER_COUNT, f"give at most {MAX_CHARACTER_COUNT} characters")
        if cast.characters:
            with self.worker.start_activity() as activity:
                files = self._get_character_files(cast, MAX_CHARACTER_COUNT)
                activity.run_task("Reading the characters", tasks.check_characters, files)
        self.workspace.set_cast(cast)

    def _compute_scene(self, motion_source: Path | int, files: CharacterFiles) -> bytes:
        if not files.characters:
            # This is quick, so it does not wait for the worker, which may be generating.
            return tasks.pack_scene(motion_source, files)
        with self.worker.start_activity() as activity:
            return activity.run_task("Fitting the characters", tasks.pack_scene, motion_source, files)

    def pack_scene(self, result_id: str | None, program: str, has_characters: bool) -> bytes:
        """Return the page data of `result_id` or, if that is None, of the idle people of the model `program`."""
        cast = self.workspace.cast if has_characters else Cast()
        if result_id is None:
            person_count = self._get_model(program).person_count
            return self._pack_scene(person_count, self._get_character_files(cast, person_count))
        files = self._get_character_files(cast, self.workspace.get_result(result_id).person_count)
        return self._pack_scene(self.workspace.get_result_directory(result_id) / MOTION_FILE, files)

    def _plan_export(self, result: Result, export_format: ExportFormat) -> tuple[str, CharacterFiles]:
        """Return the output's file name and characters. An .npz file holds the motion alone."""
        files = self._get_character_files(
            Cast() if export_format == "npz" else self.workspace.cast, result.person_count
        )
        return f"{text_to_file_stem(result.caption)}-seed{result.recipe.seed}.{export_format}", files

    def format_commands(self, result_id: str) -> dict[str, str]:
        """Return the command that writes the same file as `export_result`, for each available format."""
        result = self.workspace.get_result(result_id)
        call = self._build_call(result_id, result.recipe, result.loading_options)
        commands = {}
        for export_format in get_args(ExportFormat):
            file_name, files = self._plan_export(result, export_format)
            export_options = {
                "refine": "on" if export_format == "npz" else None,
                "characters": files.characters,
                "character_mapping": files.mapping,
            }
            commands[export_format] = call.format_command(export_options, file_name)
        return commands

    def export_result(self, result_id: str, export_format: ExportFormat, directory: Path) -> tuple[list[Path], str]:
        """Write `result_id` on the cast to `directory`. Return the files, and the stem that they share."""
        file_name, files = self._plan_export(self.workspace.get_result(result_id), export_format)
        motion_path = self.workspace.get_result_directory(result_id) / MOTION_FILE
        with self.worker.start_activity() as activity:
            label = f"Exporting {export_format.upper()}"
            paths = activity.run_task(label, tasks.export_clip, motion_path, directory / file_name, files)
        self.message = " ".join(activity.warnings)
        return paths, Path(file_name).stem
