"""The studio's HTTP routes. The server listens on the loopback address only."""

from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hhi_core.characters import CHARACTER_SUFFIXES
from hhi_core.constraints.loading import CONSTRAINT_FPS
from hhi_core.geometry.meshes import MESH_SUFFIXES
from hhi_core.settings import require
from hhi_core.studio.recipe import MAX_PROMPT_COUNT, Recipe
from hhi_core.studio.session import MAX_CHARACTER_COUNT, ExportFormat, StudioSession
from hhi_core.studio.tasks import THUMBNAIL_FILE
from hhi_core.studio.workspace import MAX_UPLOAD_MEGABYTES, Cast
from hhi_core.viewer.local_server import LocalServer, Request, Response
from hhi_core.viewer.packing import SharedMeshStore
from hhi_core.viewer.page import PageAssets, build_page_html, format_json_element
from hhi_core.viewer.palette import get_person_color

_PAGE_ASSETS = PageAssets(
    "hhi_core.studio",
    "studio.html",
    ("handles.js", "timeline.js", "draft.js", "uploads.js", "results.js", "studio.js"),
    ("controls.js", "requests.js"),
    is_served=True,
)
_UPLOAD_SUFFIXES = {"character": CHARACTER_SUFFIXES, "mesh": MESH_SUFFIXES, "mapping": (".txt",)}


@dataclass(frozen=True)
class _GenerationRequest:
    recipe: Recipe
    seed_count: int = 1


@dataclass(frozen=True)
class _SceneRequest:
    model: str
    result_id: str | None = None
    has_characters: bool = False


@dataclass(frozen=True)
class _ExportRequest:
    format: ExportFormat


class StudioServer(LocalServer):
    """The server of the page of `session`. Every route that computes or changes something is a POST."""

    def __init__(self, session: StudioSession, port: int = 0) -> None:
        self._session = session
        super().__init__("127.0.0.1", port)
        config = {
            "models": {name: asdict(model) | {"load_pipeline": None} for name, model in session.models.items()},
            "fps": CONSTRAINT_FPS,
            "personColors": [get_person_color(person_index) for person_index in range(MAX_CHARACTER_COUNT)],
            "maxPromptCount": MAX_PROMPT_COUNT,
            "maxUploadMegabytes": MAX_UPLOAD_MEGABYTES,
            "uploadSuffixes": _UPLOAD_SUFFIXES,
        }
        config_element = format_json_element("studio-config", config)
        self.page_html = build_page_html(_PAGE_ASSETS, [config_element], SharedMeshStore()).encode()

    def server_close(self) -> None:
        """Close the socket and stop the worker process."""
        super().server_close()
        self._session.worker.cancel_activities()

    def route_request(self, request: Request) -> Response | None:
        """Return the response to a request of the studio's page."""
        session = self._session
        match request.method, request.path_segments:
            case "GET", ("state",):
                return Response.from_json(self._build_state())
            case "GET", ("results",):
                results = session.workspace.results
                return Response.from_json([{"id": result_id, **asdict(results[result_id])} for result_id in results])
            case _, ("results", result_id, action):
                return self._route_result_request(request, result_id, action)
            case "POST", ("models", program, "prompts"):
                return Response.from_json(session.list_example_prompts(program))
            case "POST", ("scene",):
                scene = request.read_json(_SceneRequest)
                return Response(
                    session.pack_scene(scene.result_id, scene.model, scene.has_characters), "application/json"
                )
            case "POST", ("uploads", kind) if kind in _UPLOAD_SUFFIXES:
                return Response.from_json(self._store_upload(request, kind))
            case "POST", ("generate",):
                generation = request.read_json(_GenerationRequest)
                session.start_generation(generation.recipe, generation.seed_count)
            case "POST", ("cast",):
                session.set_cast(request.read_json(Cast))
            case "POST", ("cancel",):
                session.worker.cancel_activities()
            case _:
                return None
        return Response()

    def _route_result_request(self, request: Request, result_id: str, action: str) -> Response | None:
        workspace = self._session.workspace
        workspace.get_result(result_id)
        match request.method, action:
            case "GET", "thumbnail":
                return Response((workspace.get_result_directory(result_id) / THUMBNAIL_FILE).read_bytes(), "image/webp")
            case "GET", "commands":
                return Response.from_json(self._session.format_commands(result_id))
            case "POST", "export":
                export_format = request.read_json(_ExportRequest).format
                with TemporaryDirectory() as directory:
                    return Response.from_files(*self._session.export_result(result_id, export_format, Path(directory)))
            case "POST", "delete":
                workspace.delete_result(result_id)
                return Response()
        return None

    def _store_upload(self, request: Request, kind: str) -> str:
        file_name = request.query.get("name", "")
        suffixes = _UPLOAD_SUFFIXES[kind]
        content = request.read_body(MAX_UPLOAD_MEGABYTES * 2**20, "reduce its meshes or textures")
        require(Path(file_name).suffix.lower() in suffixes, f"a {kind} file must be one of {', '.join(suffixes)}")
        return self._session.workspace.add_upload(file_name, content)

    def _build_state(self) -> dict[str, Any]:
        session = self._session
        # This is read before the results, so that a state that reports the end of a generation has all its results.
        is_generating = session.generation_lock.locked()
        results = session.workspace.results
        return {
            "isGenerating": is_generating,
            "resultsVersion": f"{len(results)} {next(reversed(results), '')}",
            "cast": asdict(session.workspace.cast),
            "message": session.message,
            "activities": [
                {"label": activity.label, "completed": activity.completed_step_count, "total": activity.step_count}
                for activity in session.worker.activities
            ],
        }
