"""Automatic camera placement that maximizes the size of the people in the image and minimizes occlusion."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy.ndimage import maximum_filter1d, uniform_filter1d
from scipy.spatial.transform import Rotation

from hhi_core.body import Body, SurfacePoints
from hhi_core.motion.clip import Motion
from hhi_core.motion.objects import RigidObject
from hhi_core.motion.rotations import Y_AXIS, normalize_vectors
from hhi_core.motion.skeleton import BODY_JOINT_COUNT, JOINT_INDEX
from hhi_core.viewer.objects import find_extreme_indices, find_extreme_vertices, is_moving

LIGHT_DIRECTION = normalize_vectors(np.array([-0.45, 0.8, 0.55]))
"""The unit vector towards the light in camera coordinates: above, left of and behind the camera."""
MAX_PERSPECTIVE_SCALE = 10
"""The upper limit on perspective magnification, which also applies to points behind the camera."""
CANDIDATE_AZIMUTHS = np.linspace(0, 2 * np.pi, 36, endpoint=False)
"""The azimuths, in radians, among which a camera is selected."""

_ELEVATION = np.radians(14)
_MAX_SAMPLED_FRAMES = 24
_SMOOTHING_SECONDS = 1.0
# Metres by which fingers, toes and the top of the head extend past the body joints.
_MARGIN = 0.24
# The horizontal image-plane distance between two torsos, in metres, at which the arms between them are unoccluded.
_UNOCCLUDED_DISTANCE = 1.0
# A static object is kept in view if its extent and its distance from a joint are below these limits, in metres.
_MAX_STATIC_EXTENT = 1.0
_MAX_STATIC_DISTANCE = 0.3


@dataclass(frozen=True, eq=False)
class Camera:
    """A camera with a fixed orientation and distance, and a target and zoom for each frame."""

    axes: Float[np.ndarray, "3 3"]
    """The camera axes as columns: right, up, and from the target towards the camera."""
    distance: float
    targets: Float[np.ndarray, "frames 3"]
    half_extents: Float[np.ndarray, "frames 2"]
    """Half the width and half the height that must be in view, in metres at the target."""

    def project(self, points: Float[np.ndarray, "*batch 3"], frame_index: int) -> Float[np.ndarray, "*batch 3"]:
        """Project world `points` at frame `frame_index`.

        The last axis holds x (right) and y (up), in metres at the target's depth, and the perspective magnification.
        """
        # Single precision and a contiguous point axis make projecting a whole mesh ten times faster.
        offsets = points.reshape(-1, 3).T - self.targets[frame_index, :, None].astype(np.float32)
        camera_points = self.axes.T.astype(np.float32) @ offsets
        return _apply_perspective(camera_points.T, self.distance).reshape(points.shape)


def _apply_perspective(points: Float[np.ndarray, "*batch 3"], distance: float) -> Float[np.ndarray, "*batch 3"]:
    magnification = distance / np.maximum(distance - points[..., 2], distance / MAX_PERSPECTIVE_SCALE)
    return np.moveaxis(np.stack([points[..., 0] * magnification, points[..., 1] * magnification, magnification]), 0, -1)


def _is_kept_in_view(rigid_object: RigidObject, motion: Motion) -> bool:
    if is_moving(rigid_object):
        return True
    points = rigid_object.select_frames(slice(1)).to_world(find_extreme_vertices(rigid_object))[0]
    lower_bounds = points.min(axis=0)
    upper_bounds = points.max(axis=0)
    joints = motion.joints[:, :, :BODY_JOINT_COUNT]
    min_joint_distance = np.linalg.norm(joints - joints.clip(lower_bounds, upper_bounds), axis=-1).min()
    return bool((upper_bounds - lower_bounds).max() < _MAX_STATIC_EXTENT and min_joint_distance < _MAX_STATIC_DISTANCE)


def _compute_box_occlusion(
    points: Float[np.ndarray, "frames points 3"],
    view_directions: Float[np.ndarray, "frames 3"],
    bounds: Float[np.ndarray, "2 3"],
) -> Float[np.ndarray, "frames points"]:
    """Return how much the box `bounds` occludes each of `points` from a distant camera, from 0 to 1.

    All arguments are in the box's local frame.
    """
    slab_distances = (bounds[:, None, None] - points) / np.where(view_directions == 0, 1e-9, view_directions)[:, None]
    entry_distances = slab_distances.min(axis=0).max(axis=-1)
    exit_distances = slab_distances.max(axis=0).min(axis=-1)
    return ((exit_distances - np.maximum(entry_distances, 0)) / _MARGIN).clip(0, 1)


def compute_landmarks(motion: Motion, frame_indices: Int[np.ndarray, "frames"]) -> Float[np.ndarray, "frames points 3"]:
    """Return the world points that must be in view at `frame_indices`.

    They are the joints, each person's floor position and standing height (so that a crouch or a jump is recognizable),
    and the extreme vertices of the objects that move or are small and nearby.
    """
    joints = motion.joints[:, frame_indices, :BODY_JOINT_COUNT].astype(float)
    floor_points = joints[:, :, :1] * (1 - Y_AXIS)
    stature = np.ptp(motion.rest_joints[..., 1], axis=1)[:, None, None, None]
    points = np.concatenate([joints, floor_points, floor_points + stature * Y_AXIS], axis=2)
    object_points = [
        rigid_object.select_frames(frame_indices).to_world(find_extreme_vertices(rigid_object))
        for rigid_object in motion.objects
        if _is_kept_in_view(rigid_object, motion)
    ]
    return np.concatenate([*points, *object_points], axis=1)


def compute_character_landmarks(
    motion: Motion, bodies: Sequence[Body], frame_indices: Int[np.ndarray, "frames"]
) -> list[Float[np.ndarray, "frames points 3"]]:
    """Return the extreme vertices of each character among `bodies`, which may lie far from any joint of `motion`."""
    return [
        body.select_points(SurfacePoints.from_vertices(find_extreme_indices(body.vertices))).pose(
            joints[frame_indices], motion.skeleton.to_world(rotations[frame_indices])
        )
        for body, joints, rotations in zip(bodies, motion.joints, motion.rotations, strict=False)
        if body.appearance is not None
    ]


def _smooth_signal(
    signal: Float[np.ndarray, "frames channels"], window_size: int
) -> Float[np.ndarray, "frames channels"]:
    # Odd reflection extrapolates constant velocity past the ends of the clip, so the camera does not lag there.
    padded_signal = np.pad(signal, [(window_size, window_size), (0, 0)], "reflect", reflect_type="odd")
    return uniform_filter1d(uniform_filter1d(padded_signal, window_size, axis=0), window_size, axis=0)[
        window_size:-window_size
    ]


def fit_camera(
    points: Float[np.ndarray, "frames points 3"], axes: Float[np.ndarray, "3 3"], window_size: int = 1
) -> Camera:
    """Return a camera with orientation `axes` that keeps `points` in view, smoothed over `window_size` frames."""
    camera_points = points @ axes
    centers = _smooth_signal(camera_points.min(axis=1) + camera_points.max(axis=1), window_size) / 2
    distance = 4 + 3 * float(np.linalg.norm(camera_points - centers[:, None], axis=-1).max())
    # Perspective magnifies the nearer person, which shifts the center of the projected bounding box.
    image_points = _apply_perspective(camera_points - centers[:, None], distance)[..., :2]
    centers[:, :2] += _smooth_signal(image_points.min(axis=1) + image_points.max(axis=1), window_size) / 2
    padded_points = camera_points - centers[:, None]
    padded_points[..., :2] = np.abs(padded_points[..., :2]) + _MARGIN
    required_extents = _apply_perspective(padded_points, distance)[..., :2].max(axis=1)
    # The maximum filter widens each peak by the support of the smoothing filter, so that no landmark is cropped.
    half_extents = _smooth_signal(maximum_filter1d(required_extents, 2 * window_size - 1, axis=0), window_size)
    return Camera(axes, distance, centers @ axes.T, half_extents)


def _compute_occlusion_costs(
    motion: Motion, frame_indices: Int[np.ndarray, "frames"], view_directions: Float[np.ndarray, "views 3"]
) -> np.ndarray:
    """Return a cost for each of `view_directions`: occlusion of people by objects, and of moving objects by either."""
    costs = np.zeros(len(view_directions))
    joints = np.concatenate(motion.joints[:, frame_indices, :BODY_JOINT_COUNT], axis=1)
    objects = [rigid_object.select_frames(frame_indices) for rigid_object in motion.objects]
    moving_centers = {
        object_index: rigid_object.world_centers[:, None]
        for object_index, rigid_object in enumerate(objects)
        if is_moving(motion.objects[object_index])
    }
    for object_index, rigid_object in enumerate(objects):
        other_centers = [center for other_index, center in moving_centers.items() if other_index != object_index]
        local_points = rigid_object.to_local(np.concatenate([joints, *other_centers], axis=1))
        for view_index, direction in enumerate(view_directions):
            occlusion = _compute_box_occlusion(
                local_points, direction @ rigid_object.rotations, rigid_object.mesh.bounds
            ).mean(axis=0)
            costs[view_index] += occlusion[: joints.shape[1]].mean() + occlusion[joints.shape[1] :].sum() / max(
                len(moving_centers), 1
            )
    for center in moving_centers.values():
        offsets = center[:, 0] - motion.joints[:, frame_indices, JOINT_INDEX["spine2"]]
        behind_cosines = -normalize_vectors(offsets * (1 - Y_AXIS)) @ view_directions.T
        costs += (np.maximum(behind_cosines, 0) ** 2).mean(axis=(0, 1)) / len(moving_centers)
    return costs


def compute_view_axes(azimuths: Float[np.ndarray, " views"], elevation: float) -> Float[np.ndarray, "views 3 3"]:
    """Return `Camera.axes` at each of `azimuths`, from +Z towards +X, and at `elevation`. Angles are in radians."""
    return Rotation.from_euler("YX", [(azimuth, -elevation) for azimuth in azimuths]).as_matrix()


def compute_view_costs(
    motion: Motion,
    frame_indices: Int[np.ndarray, " frames"],
    aspect_ratio: float,
    candidate_axes: Float[np.ndarray, "views 3 3"],
) -> Float[np.ndarray, " views"]:
    """Return a cost for viewing `frame_indices` of `motion` with each of `candidate_axes`. Lower is better."""
    sampled_frames = frame_indices[:: -(-len(frame_indices) // _MAX_SAMPLED_FRAMES)]
    points = compute_landmarks(motion, sampled_frames)
    torso_positions = motion.joints[:, sampled_frames, JOINT_INDEX["spine2"]]
    facing_directions = motion.rotations[:, sampled_frames, 0, :, 2]

    def compute_view_cost(axes: np.ndarray) -> float:
        torso_distances = np.diff(np.sort(torso_positions @ axes[:, 0], axis=0), axis=0)
        occlusion_cost = (np.maximum(1 - torso_distances / _UNOCCLUDED_DISTANCE, 0) ** 2).sum() / max(
            torso_distances.size, 1
        )
        zoom_cost = np.log((fit_camera(points, axes).half_extents / [aspect_ratio, 1]).max(axis=1)).mean()
        # A three-quarter view shows both forward and lateral movement; a rear view shows the least.
        facing_cost = np.abs(facing_directions @ axes[:, 2] - 0.7).mean()
        # Break ties by putting the first person on the left, as in reading order.
        order_cost = ((torso_positions[0] - torso_positions[-1]) @ axes[:, 0] > 0).mean()
        return 3 * occlusion_cost + zoom_cost + 0.25 * facing_cost + 0.02 * order_cost

    occlusion_costs = _compute_occlusion_costs(motion, sampled_frames, candidate_axes[:, :, 2])
    return np.array([compute_view_cost(axes) for axes in candidate_axes]) + 1.5 * occlusion_costs


def get_smoothing_window_size(fps: float) -> int:
    """Return the odd number of frames over which a camera's pan and zoom are smoothed at `fps`."""
    return 2 * round(_SMOOTHING_SECONDS * fps / 2) + 1


def select_camera(
    motion: Motion,
    frame_indices: Int[np.ndarray, "frames"],
    aspect_ratio: float,
    *,
    is_smoothed: bool = False,
    other_motions: Sequence[Motion] = (),
    bodies: Sequence[Body] = (),
) -> Camera:
    """Select the camera that best shows `frame_indices` of `motion` in an image of `aspect_ratio` (width / height).

    `motion` must use the standard skeleton. `is_smoothed` smooths pan and zoom over time, for playback of consecutive
    frames. `other_motions` and the characters among the bound `bodies` of `motion` are also kept in view.
    """
    candidate_axes = compute_view_axes(CANDIDATE_AZIMUTHS, _ELEVATION)
    costs = compute_view_costs(motion, frame_indices, aspect_ratio, candidate_axes)
    window_size = get_smoothing_window_size(motion.fps) if is_smoothed else 1
    landmarks = [compute_landmarks(clip, frame_indices) for clip in (motion, *other_motions)]
    landmarks += compute_character_landmarks(motion, bodies, frame_indices)
    return fit_camera(np.concatenate(landmarks, axis=1), candidate_axes[costs.argmin()], window_size)
