"""Read a glTF scene from any exporter. Skeletons become people, and meshes without a skin become objects."""

import warnings
from collections import Counter
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from hhi_core.archives import PARSE_ERRORS, to_valid_unicode
from hhi_core.errors import InputError
from hhi_core.formats.coordinates import frame_time_to_fps
from hhi_core.formats.glb.animations import Samplers, select_samplers
from hhi_core.formats.glb.container import GltfContainer, get_checked_item
from hhi_core.formats.glb.vrm import get_humanoid_joints
from hhi_core.formats.options import AnimationSelector
from hhi_core.formats.rigs import NodeTree, Transforms, compose_transforms, merge_person_motions, transforms_to_rotmats
from hhi_core.formats.text import CORRUPT_FILE_HINT
from hhi_core.geometry.mesh_files import MAX_FACES
from hhi_core.motion import Motion, RigidObject
from hhi_core.motion.clip import MAX_FPS, MAX_JOINT_FRAMES, check_fps
from hhi_core.motion.provenance import parse_provenance
from hhi_core.settings import require

if TYPE_CHECKING:
    from trimesh import Trimesh

_DEFAULT_TRS = {"translation": [0, 0, 0], "rotation": [0, 0, 0, 1], "scale": [1, 1, 1]}
BUFFER_COMPRESSION = {"EXT_meshopt_compression", "KHR_meshopt_compression"}
MESH_COMPRESSION = {"KHR_draco_mesh_compression"}
_VALUES_PER_KEY = {"LINEAR": 1, "STEP": 1, "CUBICSPLINE": 3}
_TRIANGLES_MODE = 4
MAX_OBJECTS = 1000
MAX_SCENE_FACES = 5 * MAX_FACES
_MAX_KEYS = len(_DEFAULT_TRS) * MAX_JOINT_FRAMES
# Curves without one key per frame (hand-keyed or decimated) are sampled at this rate.
_SAMPLING_FPS = 30.0


@dataclass(frozen=True)
class _Curve:
    """The keyframes of one animated node property."""

    times: Float[np.ndarray, " keys"]
    values: Float[np.ndarray, "key_values channels"]
    """One row per key, or three for a cubic spline: in-tangent, value and out-tangent."""
    interpolation: str

    def sample(self, times: Float[np.ndarray, " frames"]) -> Float[np.ndarray, "frames channels"]:
        """Interpolate the curve at `times`, in seconds."""
        key_positions = np.interp(times, self.times, np.arange(len(self.times)))
        # Timestamps are float32, so snap a frame within 1% of a key interval to that key.
        key_positions = np.where(
            np.abs(key_positions - key_positions.round()) < 0.01, key_positions.round(), key_positions
        )
        previous_keys = np.floor(key_positions).astype(int)
        next_keys = np.ceil(key_positions).astype(int)
        fraction = key_positions[:, None] % 1
        if self.interpolation == "CUBICSPLINE":
            key_intervals = self.times[next_keys] - self.times[previous_keys]
            in_tangents, key_values, out_tangents = (self.values[i::3] for i in range(3))
            tangent_term = (
                fraction
                * (1 - fraction)
                * ((1 - fraction) * out_tangents[previous_keys] - fraction * in_tangents[next_keys])
            )
            hermite_weight = fraction**2 * (3 - 2 * fraction)
            return (
                key_values[previous_keys]
                + hermite_weight * (key_values[next_keys] - key_values[previous_keys])
                + key_intervals[:, None] * tangent_term
            )
        start_values = self.values[previous_keys].astype(np.float64)
        end_values = self.values[next_keys]
        if self.interpolation == "STEP":
            return start_values
        if start_values.shape[1] != 4:
            return start_values + fraction * (end_values - start_values)
        # Quaternions use spherical linear interpolation along the shorter arc.
        cosine = np.vecdot(start_values, end_values)[:, None]
        angle = np.arccos(np.abs(cosine).clip(max=1 - 1e-12))
        start_weight = np.sin((1 - fraction) * angle)
        end_weight = np.sin(fraction * angle) * np.copysign(1, cosine)
        return (start_weight * start_values + end_weight * end_values) / np.sin(angle)


Curves = dict[tuple[int, str], _Curve]


def _read_curves(container: GltfContainer, samplers: Samplers) -> Curves:
    curves = {}
    times_by_accessor = {}
    key_count = 0
    for (node, target_path), sampler in samplers.items():
        container.get_entry("nodes", node)
        if (time_accessor := sampler["input"]) not in times_by_accessor:
            times_by_accessor[time_accessor] = container.read_accessor(time_accessor, 1)[:, 0].astype(np.float64)
            require(
                bool((np.diff(times_by_accessor[time_accessor]) >= 0).all()),
                f"its keys are out of order; {CORRUPT_FILE_HINT}",
            )
        key_values = container.read_accessor(sampler["output"], len(_DEFAULT_TRS[target_path]))
        interpolation = sampler.get("interpolation", "LINEAR")
        has_expected_length = len(key_values) == _VALUES_PER_KEY[interpolation] * len(times_by_accessor[time_accessor])
        require(
            has_expected_length,
            f"a curve has {len(key_values)} values for {len(times_by_accessor[time_accessor])} keys; "
            f"{CORRUPT_FILE_HINT}",
        )
        key_count += len(times_by_accessor[time_accessor])
        require(key_count <= _MAX_KEYS, f"its keys are over the limit of {_MAX_KEYS:,}; export a shorter clip")
        curves[node, target_path] = _Curve(times_by_accessor[time_accessor], key_values, interpolation)
    return curves


def _find_skeleton_roots(tree: NodeTree, joint_nodes: list[int]) -> dict[int, int]:
    """Map each joint to its topmost ancestor among `joints`."""
    roots: dict[int, int] = {}
    joint_set = set(joint_nodes)
    for node in tree.list_nodes_with_ancestors(joint_nodes):
        if tree.parents[node] in roots or node in joint_set:
            roots[node] = roots.get(tree.parents[node], node)
    return roots


def _infer_timing(curves: Curves, declared_fps: float | None, keyframes_as_frames: bool) -> tuple[float, float, int]:
    """Return the start time in seconds, the frame rate and the frame count of `curves`."""
    key_times = [curve.times for curve in curves.values()] or [np.zeros(1)]
    start_time = min(times[0] for times in key_times)
    end_time = max(times[-1] for times in key_times)
    densest_times = max(key_times, key=len)
    fps = _SAMPLING_FPS
    time_steps = np.diff(densest_times)
    if len(time_steps) and np.ptp(time_steps) < 0.1 * time_steps.mean() and 1 / MAX_FPS <= time_steps.mean() < 0.1:
        fps = frame_time_to_fps(time_steps.mean())
    fps = declared_fps or fps
    check_fps(fps)
    return start_time, fps, len(densest_times) if keyframes_as_frames else round((end_time - start_time) * fps) + 1


def compute_local_transforms(node: dict[str, Any], animated_trs: dict[str, np.ndarray]) -> Transforms:
    """Return the transform of `node` in its parent's frame, with the properties in `animated_trs` replaced."""
    if "matrix" in node and not animated_trs:
        return np.array(node["matrix"], dtype=np.float32).reshape(1, 4, 4).mT
    return compose_transforms(
        *(
            animated_trs.get(target_path, np.array([node.get(target_path, default_value)], float))
            for target_path, default_value in _DEFAULT_TRS.items()
        )
    )


def get_triangle_primitives(container: GltfContainer, mesh_index: int) -> list[dict[str, Any]]:
    """Return the primitives of mesh `mesh_index`, excluding points and lines."""
    primitives = [
        primitive
        for primitive in container.get_entry("meshes", mesh_index)["primitives"]
        if primitive.get("mode") not in range(_TRIANGLES_MODE)
    ]
    is_triangle_list = all(primitive.get("mode", _TRIANGLES_MODE) == _TRIANGLES_MODE for primitive in primitives)
    require(is_triangle_list, "a mesh is stored as strips or fans; export it as triangles")
    return primitives


def _check_object_limits(container: GltfContainer, mesh_indices: list[int]) -> None:
    require(len(mesh_indices) <= MAX_OBJECTS, f"it has over the limit of {MAX_OBJECTS} objects; export fewer")
    corner_count = 0
    for mesh_index, instance_count in Counter(mesh_indices).items():
        for primitive in get_triangle_primitives(container, mesh_index):
            position_accessor = primitive["attributes"]["POSITION"]
            accessors = [
                container.get_entry("accessors", index)
                for index in (position_accessor, primitive.get("indices", position_accessor))
            ]
            corner_count += instance_count * max(int(accessor["count"]) for accessor in accessors)
    require(
        corner_count <= 3 * MAX_SCENE_FACES,
        f"its objects have {corner_count // 3:,} faces, over the limit of {MAX_SCENE_FACES:,}; decimate them first",
    )


def read_faces(container: GltfContainer, primitive: dict[str, Any], vertex_count: int) -> Int[np.ndarray, "faces 3"]:
    """Return the vertex indices of the triangles of `primitive`, which has `vertex_count` vertices."""
    vertex_indices = (
        container.read_accessor(primitive["indices"], 1).astype(np.int64)
        if "indices" in primitive
        else np.arange(vertex_count)
    )
    require(
        0 <= int(vertex_indices.min()) <= int(vertex_indices.max()) < vertex_count,
        f"a mesh is damaged; {CORRUPT_FILE_HINT}",
    )
    return vertex_indices.reshape(-1, 3)


def _read_mesh(container: GltfContainer, mesh_index: int) -> "Trimesh":
    from trimesh import Trimesh

    primitives = get_triangle_primitives(container, mesh_index)
    vertices = [np.empty((0, 3))]
    faces = [np.empty((0, 3), np.int64)]
    vertex_count = 0
    for primitive in primitives:
        primitive_vertices = container.read_accessor(primitive["attributes"]["POSITION"], 3)
        vertices.append(primitive_vertices)
        faces.append(read_faces(container, primitive, len(primitive_vertices)) + vertex_count)
        vertex_count += len(primitive_vertices)
    # Exporters duplicate vertices along normal, UV and material seams, so those meshes need their vertices merged.
    has_split_vertices = len(primitives) > 1 or any(
        len(primitive["attributes"]) > 1 or "indices" not in primitive for primitive in primitives
    )
    return Trimesh(np.concatenate(vertices), np.concatenate(faces), process=has_split_vertices)


def _build_rigid_object(name: str, mesh: "Trimesh", world_transforms: Transforms) -> RigidObject:
    rotmats = transforms_to_rotmats(world_transforms)
    scale_matrices = rotmats.mT @ world_transforms[:, :3, :3]
    if np.ptp(scale_matrices, axis=0).max() > 0.01 * np.abs(scale_matrices).max():
        warnings.warn(f"{name} changes size, but is read as rigid, at its size in the first frame", stacklevel=6)
    if not np.allclose(scale_matrices[0], np.eye(3), atol=1e-5):
        faces = mesh.faces if np.linalg.det(scale_matrices[0]) > 0 else mesh.faces[:, ::-1]
        mesh = type(mesh)(mesh.vertices @ scale_matrices[0].T, faces, process=False)
    return RigidObject(name, mesh, world_transforms[:, :3, 3], rotmats)


def list_scene_nodes(document: dict[str, Any], tree: NodeTree) -> list[int]:
    """Return the nodes of the default scene, or all nodes if `document` has no scenes."""
    all_nodes = tree.list_nodes_with_ancestors(range(len(tree.parents)))
    if not (scenes := document.get("scenes")):
        return all_nodes
    scene_nodes = set(get_checked_item(scenes, document.get("scene", 0)).get("nodes", []))
    require(scene_nodes <= set(all_nodes), f"its scene references a node that does not exist; {CORRUPT_FILE_HINT}")
    for node in all_nodes:
        if tree.parents[node] in scene_nodes:
            scene_nodes.add(node)
    return sorted(scene_nodes)


def read_node_tree(document: dict[str, Any]) -> NodeTree:
    """Return the tree of all nodes in `document`, after validating its child and joint indices."""
    nodes = document.get("nodes", [])
    parent_by_node = {
        child_index: index for index, node in enumerate(nodes) for child_index in node.get("children", [])
    }
    joint_nodes = [joint_index for skin in document.get("skins", []) for joint_index in skin["joints"]]
    for index in (*parent_by_node, *joint_nodes):
        get_checked_item(nodes, index)
    require(
        len(parent_by_node) == sum(len(node.get("children", [])) for node in nodes),
        f"a node has two parents; {CORRUPT_FILE_HINT}",
    )
    node_names = [to_valid_unicode(node.get("name") or f"node{index}") for index, node in enumerate(nodes)]
    return NodeTree(node_names, [parent_by_node.get(index, -1) for index in range(len(nodes))])


def _parse_node_tree(document: dict[str, Any]) -> tuple[NodeTree, list[int], list[int]]:
    """Return the tree of all nodes in `document`, and the indices of the scene's joint nodes and object nodes."""
    nodes = document.get("nodes", [])
    tree = read_node_tree(document)
    humanoid_names = get_humanoid_joints(document)
    tree = replace(tree, names=[humanoid_names.get(index, name) for index, name in enumerate(tree.names)])
    if humanoid_names:
        # In a VRM avatar, the remaining bones drive hair and clothing, and unskinned meshes are accessories.
        return tree, [*humanoid_names], []
    scene_nodes = list_scene_nodes(document, tree)
    scene_node_set = set(scene_nodes)
    skins = [skin["joints"] for skin in document.get("skins", [])]
    require(all(len(set(skin)) == len(skin) for skin in skins), f"a skeleton lists a joint twice; {CORRUPT_FILE_HINT}")
    are_skins_complete = all(len({joint_index in scene_node_set for joint_index in skin}) < 2 for skin in skins)
    require(are_skins_complete, f"some joints of a skeleton are not in its scene; {CORRUPT_FILE_HINT}")
    # An exporter may write no skin for a skeleton that has no mesh.
    joint_nodes = [node for skin in skins for node in skin if node in scene_node_set] or [
        index for index in scene_nodes if "mesh" not in nodes[index]
    ]
    unskinned_mesh_nodes = [index for index in scene_nodes if "mesh" in nodes[index] and "skin" not in nodes[index]]
    return tree, joint_nodes, [index for index in unskinned_mesh_nodes if not _get_extra(nodes[index], "hhi_contact")]


def _get_extra(entry: dict[str, Any], key: str) -> Any:
    return extras.get(key) if isinstance(extras := entry.get("extras"), dict) else None


def _read_objects(
    container: GltfContainer, tree: NodeTree, object_nodes: list[int], world_transforms: dict[int, Transforms]
) -> list[RigidObject]:
    """Return one object for each of `object_nodes` whose mesh has faces. Nodes may instance the same mesh."""
    mesh_indices = [container.document["nodes"][node]["mesh"] for node in object_nodes]
    meshes = {mesh_index: _read_mesh(container, mesh_index) for mesh_index in set(mesh_indices)}
    return [
        _build_rigid_object(tree.names[node], meshes[mesh_index], world_transforms[node])
        for node, mesh_index in zip(object_nodes, mesh_indices, strict=True)
        if len(meshes[mesh_index].faces)
    ]


def _read_person_motions(
    container: GltfContainer, keyframes_as_frames: bool, animation: AnimationSelector | None
) -> list[Motion]:
    document = container.document
    hhi_metadata = _get_extra(container.document, "hhi") or {}
    tree, joint_nodes, object_nodes = _parse_node_tree(document)
    # Only the meshes of objects are read.
    unsupported_extensions = BUFFER_COMPRESSION | MESH_COMPRESSION if object_nodes else BUFFER_COMPRESSION
    require(
        unsupported_extensions.isdisjoint(document.get("extensionsRequired", [])),
        "it is compressed; export it uncompressed",
    )
    curves = _read_curves(container, select_samplers(container, _find_skeleton_roots(tree, joint_nodes), animation))
    _check_object_limits(container, [document["nodes"][node_index]["mesh"] for node_index in object_nodes])
    start_time, fps, frame_count = _infer_timing(curves, hhi_metadata.get("fps"), keyframes_as_frames)
    tree.check_size_limits(frame_count, joint_nodes, object_nodes)
    if not curves:
        warnings.warn("the file has no skeletal animation: read its rest pose as one frame", stacklevel=4)
    times = start_time + np.arange(frame_count) / fps
    if keyframes_as_frames:
        curves = {target: replace(curve, times=times[: len(curve.times)]) for target, curve in curves.items()}

    def sample_local_transforms(node_index: int) -> Transforms:
        animated_trs = {
            target_path: curves[node_index, target_path].sample(times)
            for target_path in _DEFAULT_TRS
            if (node_index, target_path) in curves
        }
        return np.broadcast_to(
            compute_local_transforms(document["nodes"][node_index], animated_trs), (frame_count, 4, 4)
        )

    world_transforms = tree.compute_world_transforms([*joint_nodes, *object_nodes], sample_local_transforms)
    rest_transforms = tree.compute_world_transforms(
        joint_nodes, lambda node_index: compute_local_transforms(document["nodes"][node_index], {})
    )
    first_person, *other_people = tree.build_person_motions(joint_nodes, world_transforms, rest_transforms, fps)
    objects = _read_objects(container, tree, object_nodes, world_transforms)
    captions = [*map(to_valid_unicode, np.ravel(hhi_metadata.get("captions", [])))]
    action = to_valid_unicode(hhi_metadata.get("action", ""))
    provenance = parse_provenance(to_valid_unicode(hhi_metadata.get("provenance", "")))
    return [
        replace(first_person, objects=objects, captions=captions, action=action, provenance=provenance),
        *other_people,
    ]


@contextmanager
def report_parse_errors() -> Generator[None]:
    """Convert the exceptions that a malformed glTF document causes to `InputError`."""
    try:
        yield
    except InputError:
        raise
    except PARSE_ERRORS as error:
        raise InputError(
            f"damaged or not a glTF file ({type(error).__name__}: {str(error)[:120]}); {CORRUPT_FILE_HINT}"
        ) from None


def read_glb_people(
    path: Path, *, keyframes_as_frames: bool = False, animation: AnimationSelector | None = None
) -> list[Motion]:
    """Return one motion per person in `path`, on its own skeleton. The first carries the objects and captions."""
    with report_parse_errors():
        return _read_person_motions(GltfContainer.from_file(path), keyframes_as_frames, animation)


def read_glb(path: Path, *, keyframes_as_frames: bool = False) -> Motion:
    """Read the scene as one clip. With `keyframes_as_frames`, each key is one frame regardless of its timestamp."""
    return merge_person_motions(read_glb_people(path, keyframes_as_frames=keyframes_as_frames))
