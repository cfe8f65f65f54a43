"""Correct a captured interaction: first whole bodies and objects, then the hands."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from hhi_core.body import BodySource, dress
from hhi_core.devices import DeviceLike, resolve_device
from hhi_core.motion import Y_AXIS, Motion, detect_static_fingers, solve_motion_in_windows
from hhi_core.refinement import estimate_floor_height, is_near_object, smooth_motion
from hhi_core.settings import require
from interact_hoi.correction.full_body import correct_bodies
from interact_hoi.correction.hands import correct_hands
from interact_hoi.correction.movable_object import MovableObject
from interact_hoi.correction.object_motion import compute_min_heights, compute_motion_weights, resolve_floor_penetration
from interact_hoi.validation import check_interaction

STAGES = ("body", "hands")


def correct(
    motion: Motion, *, body: BodySource | None = None, device: DeviceLike = None, stages: Collection[str] = STAGES
) -> Motion:
    """Return `motion` with reduced jitter and penetration, and with the hands in contact with grasped objects.

    `stages` selects the full-body stage, the hand stage or both.
    """
    require(
        bool(stages) and set(stages) <= set(STAGES),
        f"stages={stages!r} must contain one or both of {' and '.join(STAGES)}",
    )
    check_interaction(motion)
    motion, bodies = dress(motion, body)
    torch_device = resolve_device(device)
    has_static_fingers = [detect_static_fingers(motion, person_index) for person_index in range(motion.num_people)]
    # A seated person's feet may be above the floor, so the lowest object also bounds the floor height.
    floor_height = estimate_floor_height(motion)
    if floor_height > 0:
        min_object_height = min(compute_min_heights(rigid_object).min() for rigid_object in motion.objects)
        floor_height = float(np.clip(min_object_height, 0, floor_height))
    motion = motion.moved(shift=-floor_height * Y_AXIS)
    if "body" in stages:
        fps = motion.fps
        motion = smooth_motion(motion)
        # Static objects are not lifted, because other objects may rest on them.
        objects = [
            resolve_floor_penetration(rigid_object, fps)
            if compute_motion_weights(rigid_object, fps).max() == 1
            else rigid_object
            for rigid_object in motion.objects
        ]
        motion = replace(motion, objects=objects)

    def correct_window(start: int, stop: int) -> Motion:
        window = motion.crop(start, stop)
        movable_objects = [
            MovableObject(rigid_object, window.fps, torch_device)
            for rigid_object in window.objects
            if is_near_object(window, rigid_object)
        ]
        window = correct_bodies(window, bodies, movable_objects, torch_device) if "body" in stages else window
        return (
            correct_hands(window, bodies, movable_objects, has_static_fingers, torch_device)
            if "hands" in stages
            else window
        )

    return solve_motion_in_windows(motion.num_frames, correct_window).moved(shift=floor_height * Y_AXIS)
