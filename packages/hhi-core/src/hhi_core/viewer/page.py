"""A self-contained HTML page that plays clips offline, individually or side by side."""

import json
import lzma
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from hhi_core.body import BodySource, dress, load_open_body
from hhi_core.errors import InputError
from hhi_core.motion.clip import Motion
from hhi_core.motion.gltf_metadata import build_gltf_metadata
from hhi_core.motion.provenance import merge_provenance
from hhi_core.motion.skeleton import STANDARD_SKELETON
from hhi_core.viewer.camera import LIGHT_DIRECTION, select_camera
from hhi_core.viewer.constraint_markers import format_constraint_errors, pack_constraints
from hhi_core.viewer.file_names import text_to_file_stem
from hhi_core.viewer.packing import PackedData, SharedMeshStore, pack_array, pack_objects, pack_person
from hhi_core.viewer.palette import (
    BACKGROUND_COLOR,
    CONTACT_COLOR,
    CONTACT_CONSTRAINT_COLOR,
    FOREGROUND_COLOR,
    GRID_COLOR,
)

_VIEWER_PACKAGE = "hhi_core.viewer"
_COMMON_SCRIPTS = ("dom.js", "unpack.js", "meshes.js", "constraints.js", "viewer.js", "playback.js")
_ASPECT_RATIO = 1.6


@dataclass(frozen=True)
class PageAssets:
    """The files of one type of page."""

    package: str
    """The package that holds `controls_file` and `scripts`."""
    controls_file: str
    scripts: tuple[str, ...]
    viewer_scripts: tuple[str, ...] = ()
    """The optional scripts of the viewer that `scripts` use."""
    is_served: bool = False
    """Whether the page may send requests to its own origin. Otherwise its security policy blocks all requests."""


@dataclass(frozen=True)
class ClipRecipe:
    """How to generate one clip of a page again."""

    label: str
    """The clip's seed and index, as text."""
    command: str


_PLAYER_ASSETS = PageAssets(_VIEWER_PACKAGE, "player.html", ("player.js",), ("controls.js", "export.js"))


def pack_group(group: Sequence[Motion], body: BodySource | None, mesh_store: SharedMeshStore) -> PackedData:
    """Return the page data of `group`: a pane for each clip, and one camera path. Meshes are added to `mesh_store`."""
    motions = []
    bodies_by_pane = []
    panes = []
    for source_motion in group:
        motion, bodies = dress(source_motion, body)
        # The page resizes the open body itself, so that people of all sizes share one mesh.
        display_bodies = [
            load_open_body() if body is None and load_open_body().is_scalable_to(bound_body.rest_joints) else bound_body
            for bound_body in bodies
        ]
        packed_people = [
            pack_person(motion, person_index, display_body, mesh_store)
            for person_index, display_body in enumerate(display_bodies)
        ]
        panes.append(
            {
                "people": packed_people,
                "constraints": pack_constraints(source_motion),
                **pack_objects(motion, bodies, mesh_store),
            }
        )
        motions.append(motion)
        bodies_by_pane.append(bodies)
    primary_motion, *other_motions = motions
    camera = select_camera(
        primary_motion,
        np.arange(primary_motion.num_frames),
        _ASPECT_RATIO,
        is_smoothed=True,
        other_motions=other_motions,
        bodies=bodies_by_pane[0],
    )
    return {
        "fps": primary_motion.fps,
        "numFrames": primary_motion.num_frames,
        "panes": panes,
        "cameraOffset": (camera.distance * camera.axes[:, 2]).tolist(),
        "lightDirection": (camera.axes @ LIGHT_DIRECTION).tolist(),
        "cameraTargets": pack_array(camera.targets),
        "halfExtents": pack_array(camera.half_extents),
    }


def format_attribution(motions: Sequence[Motion]) -> str:
    """Return the matched captions, model and licence of those of `motions` that have them, and constraint errors."""
    provenance = merge_provenance(motion.provenance for motion in motions)
    lines = [*map(format_constraint_errors, motions), *(provenance.format_lines() if provenance else ())]
    return "\n".join(filter(None, lines))


def format_json_element(element_id: str, json_value: Any) -> str:
    """Return an HTML script element with the id `element_id` that contains `json_value` as JSON."""
    # Escaping "<" prevents a caption from closing the script element or opening an HTML comment.
    json_text = json.dumps(json_value, separators=(",", ":")).replace("<", r"\u003c")
    return f'<script type="application/json" id="{element_id}">{json_text}</script>'


def _read_asset(file_name: str, package: str = _VIEWER_PACKAGE) -> str:
    return files(package).joinpath(file_name).read_text("utf-8")


def build_page_html(
    assets: PageAssets, data_elements: list[str], mesh_store: SharedMeshStore, labels: Sequence[str] = ("",)
) -> str:
    """Return the HTML of a viewer page with one pane for each of `labels`, and the controls and scripts of `assets`."""
    scripts = [
        lzma.decompress(files(_VIEWER_PACKAGE).joinpath("vendor/three.min.js.xz").read_bytes()).decode(),
        *map(_read_asset, (*_COMMON_SCRIPTS, *assets.viewer_scripts)),
        *(_read_asset(file_name, assets.package) for file_name in assets.scripts),
    ]
    controls_template = Template(_read_asset(assets.controls_file, assets.package))
    palette = {
        "background": BACKGROUND_COLOR,
        "grid": GRID_COLOR,
        "foreground": FOREGROUND_COLOR,
        "contact": CONTACT_COLOR,
        "link": CONTACT_CONSTRAINT_COLOR,
    }
    skeleton = {"jointNames": STANDARD_SKELETON.names, "parentIndices": STANDARD_SKELETON.parents}
    config_element = format_json_element("viewer-config", {"palette": palette, "paneLabels": list(labels), **skeleton})
    return Template(_read_asset("page.html")).substitute(
        style=_read_asset("page.css"),
        background="rgb({} {} {})".format(*BACKGROUND_COLOR),
        foreground="rgb({} {} {})".format(*FOREGROUND_COLOR),
        connect_source="'self'" if assets.is_served else "'none'",
        image_source="'self' data:" if assets.is_served else "data:",
        controls=controls_template.substitute(playback_controls=_read_asset("controls.html")),
        json_elements="\n".join(
            [
                config_element,
                *map(format_json_element, mesh_store.arrays, mesh_store.arrays.values(), strict=True),
                *data_elements,
            ]
        ),
        script="\n".join(scripts),
    )


def _build_playlist_entry(group: Sequence[Motion], clip_index: int, note: str, recipe: ClipRecipe | None) -> PackedData:
    caption = "".join(group[0].captions[:1])
    return {
        "caption": caption,
        "note": note,
        "attribution": format_attribution(group),
        "recipe": recipe and asdict(recipe),
        "fileStem": f"{text_to_file_stem(caption)}-{clip_index}",
        "gltfMetadata": build_gltf_metadata(group[0]),
    }


def write_comparison_page(
    groups: Sequence[Sequence[Motion]],
    labels: Sequence[str],
    path: Path,
    body: BodySource | None = None,
    notes: Sequence[str] = (),
    recipes: Sequence[ClipRecipe] = (),
) -> None:
    """Write a page to `path` that plays the clips of each of `groups` in sync, side by side, with one camera.

    `labels` name the panes. A group's title is the first caption of its first clip. `notes` are plain text. They
    and `recipes` have one entry per group, or none.
    """
    if not groups or not labels:
        raise InputError("there is nothing to show; give at least one clip")
    if notes and len(notes) != len(groups):
        raise InputError(f"{len(groups)} groups of clips have {len(notes)} notes; give one for each, or none")
    for group_index, group in enumerate(groups):
        if len(group) != len(labels):
            raise InputError(f"group {group_index} has {len(group)} clips for {len(labels)} labels; give one for each")
        if len({(motion.num_frames, round(motion.fps, 2)) for motion in group}) > 1:
            raise InputError(
                f"the clips of group {group_index} differ in length or frame rate; crop or resample them to match"
            )
    mesh_store = SharedMeshStore()
    clip_elements = [
        format_json_element(f"clip-{group_index}", pack_group(group, body, mesh_store))
        for group_index, group in enumerate(groups)
    ]
    playlist = [
        _build_playlist_entry(group, index, notes[index] if notes else "", recipes[index] if recipes else None)
        for index, group in enumerate(groups)
    ]
    path.write_text(
        build_page_html(
            _PLAYER_ASSETS, [format_json_element("playlist", playlist), *clip_elements], mesh_store, labels
        ),
        "utf-8",
    )


def write_page(
    motions: Sequence[Motion], path: Path, body: BodySource | None = None, recipes: Sequence[ClipRecipe] = ()
) -> None:
    """Write a self-contained offline page to `path` that plays each of `motions` under its first caption."""
    write_comparison_page([[motion] for motion in motions], [""], path, body, recipes=recipes)
