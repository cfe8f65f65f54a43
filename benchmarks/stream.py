"""Stream with InterCMDM for several minutes, and report throughput, memory and the worst minute against the capture.

uv run benchmarks/stream.py runs/data/actions      # written by tools/build_starter_data.py
"""

import resource
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from support.action_checks import passes_check
from support.pair_geometry import Pair

from hhi_core import metrics
from hhi_core.datasets import open_dataset
from hhi_core.datasets.directory import load_clip
from hhi_core.features.layout import FPS
from hhi_core.motion import concatenate_motions
from hhi_core.motion.skeleton import BODY_JOINT_COUNT, JOINT_INDEX
from hhi_core.terminal import JsonFlag, print_result, run_script
from intercmdm import InterCMDM

PROMPT_SECONDS = 6
WALKING_PROMPT = "two people walk side by side"
HANDSHAKE_PROMPT = "two people shake hands"
CONSTANT_PROMPTS = ("two people dance salsa", WALKING_PROMPT, HANDSHAKE_PROMPT)
SWITCH_SEEDS = range(2027, 2037)
MIN_PELVIS_DISTANCE = 0.25

Statistics = dict[str, float]


def compute_motion_statistics(joints: np.ndarray) -> Statistics:
    """Return the posture, spacing, speed and foot metrics of two people's `joints`, [people, frames, joints, 3]."""
    spine_vectors = joints[:, :, JOINT_INDEX["neck"]] - joints[:, :, JOINT_INDEX["pelvis"]]
    return {
        "lean_degrees": np.degrees(np.arccos(spine_vectors[..., 1] / np.linalg.norm(spine_vectors, axis=-1))).mean(),
        "off_floor_m": np.abs(metrics.foot_clearance(joints)).max(),
        "apart_m": np.linalg.norm(joints[0, :, 0] - joints[1, :, 0], axis=-1).mean(),
        "pelvis_height_m": joints[:, :, 0, 1].mean(),
        "speed_m_s": FPS * np.linalg.norm(np.diff(joints[:, :, :BODY_JOINT_COUNT], axis=1), axis=-1).mean(),
        "skating_m_s": metrics.foot_skating(joints, FPS),
    }


def average_capture_statistics(statistics_by_caption: dict[str, list[Statistics]], prompts: list[str]) -> Statistics:
    """Return the mean of each captured statistic over `prompts`, with equal weight for each prompt."""
    groups = [statistics_by_caption[prompt] for prompt in prompts]
    return {key: np.mean([np.mean([clip[key] for clip in group]) for group in groups]) for key in groups[0][0]}


def measure_stream(
    model: InterCMDM,
    prompts: Sequence[str],
    duration_minutes: int,
    statistics_by_caption: dict[str, list[Statistics]],
    rng: np.random.Generator,
) -> dict[str, Any]:
    """Stream for `duration_minutes`, drawing one of `prompts` every `PROMPT_SECONDS`, and return the metrics."""
    blocks_per_prompt = FPS * PROMPT_SECONDS // model.block_frames
    stream = model.stream(prompts[0])
    generated_statistics = []
    capture_statistics = []
    close_fractions = []
    max_displacements = []
    joints = []
    latencies = []
    peak_memory_mb = []
    generation_seconds = 0.0
    for _ in range(duration_minutes):
        minute_prompts = [str(prompt) for prompt in rng.choice(prompts, 60 // PROMPT_SECONDS)]
        previous_joints = joints[-1:]
        joints = []
        for prompt in minute_prompts:
            start_time = time.perf_counter()
            stream.prompt = prompt
            joints.append(next(stream).joints)
            latencies.append(time.perf_counter() - start_time)
            joints += [block.joints for block in islice(stream, blocks_per_prompt - 1)]
            generation_seconds += time.perf_counter() - start_time
        minute_joints = np.concatenate(joints, axis=1)
        generated_statistics.append(compute_motion_statistics(minute_joints))
        pelvis_distances = np.linalg.norm(minute_joints[0, :, 0] - minute_joints[1, :, 0], axis=-1)
        close_fractions.append(np.mean(pelvis_distances < MIN_PELVIS_DISTANCE))
        displacements = np.diff(np.concatenate([*previous_joints, minute_joints], axis=1), axis=1)
        max_displacements.append(np.linalg.norm(displacements, axis=-1).max())
        capture_statistics.append(average_capture_statistics(statistics_by_caption, minute_prompts))
        peak_memory_mb.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    summary: dict[str, Any] = {
        f"{key}, worst minute / capture": [
            max(minute[key] for minute in generated_statistics),
            np.mean([minute[key] for minute in capture_statistics]),
        ]
        for key in generated_statistics[0]
        if key not in ("speed_m_s", "pelvis_height_m")
    }
    summary["pelvis_height_m, mean / capture"] = [
        np.mean([minute["pelvis_height_m"] for minute in minutes])
        for minutes in (generated_statistics, capture_statistics)
    ]
    summary[f"% of frames with the pelvises under {MIN_PELVIS_DISTANCE} m apart"] = 100 * np.mean(close_fractions)
    summary["largest joint displacement between frames, m"] = max(max_displacements)
    summary["share of the capture's speed, slowest minute"] = min(
        generated_minute["speed_m_s"] / capture_minute["speed_m_s"]
        for generated_minute, capture_minute in zip(generated_statistics, capture_statistics, strict=True)
    )
    summary["metres from the start"] = np.linalg.norm(joints[-1][0, -1, 0, ::2])
    summary["peak MB after the first minute / the last"] = [peak_memory_mb[0], peak_memory_mb[-1]]
    summary["frames a second"] = 60 * FPS * duration_minutes / generation_seconds
    summary["seconds from a prompt to its first block, longest"] = max(latencies)
    return {key: np.round(np.array(metric_value, dtype=float), 3).tolist() for key, metric_value in summary.items()}


def count_switches_to_handshake(model: InterCMDM) -> int:
    """Count the `SWITCH_SEEDS` in which a walking pair shakes hands within `PROMPT_SECONDS` of the prompt."""
    block_count = FPS * PROMPT_SECONDS // model.block_frames
    handshake_count = 0
    for seed in SWITCH_SEEDS:
        stream = model.stream(WALKING_PROMPT, seed=seed)
        for _ in range(block_count):
            next(stream)
        stream.prompt = HANDSHAKE_PROMPT
        motion = concatenate_motions(list(islice(stream, block_count)))
        handshake_count += passes_check("handshake", Pair.from_motion(motion))
    return handshake_count


def main(
    data: tyro.conf.Positional[Path], checkpoint: str | None = None, minutes: int = 10, as_json: JsonFlag = False
) -> None:
    """Print the metrics of one stream for each constant prompt, and of one stream with changing prompts."""
    model = InterCMDM.from_pretrained(checkpoint)
    statistics_by_caption = defaultdict(list)
    two_person_entries = [entry for entry in open_dataset(data).splits["train"] if not entry.name.startswith("solo_")]
    for motion in map(load_clip, two_person_entries):
        statistics_by_caption[motion.captions[0]].append(compute_motion_statistics(motion.joints))
    rng = np.random.default_rng(0)
    # Warm up, so that initialization does not count as latency.
    next(model.stream(CONSTANT_PROMPTS[0]))

    known_prompts = [prompt for prompt in model.example_prompts if prompt in statistics_by_caption]
    prompts_by_name = {prompt: [prompt] for prompt in CONSTANT_PROMPTS} | {"changing prompts": known_prompts}
    summaries = {
        name: measure_stream(model, prompts, minutes, statistics_by_caption, rng)
        for name, prompts in prompts_by_name.items()
    }
    summaries["walking, then a handshake"] = {
        f"seeds of {len(SWITCH_SEEDS)} with a handshake within {PROMPT_SECONDS} s": count_switches_to_handshake(model)
    }
    lines = []
    for name, summary in summaries.items():
        lines += [name, *(f"  {key}: {metric_value}" for key, metric_value in summary.items())]
    print_result(summaries, "\n".join(lines), as_json)


if __name__ == "__main__":
    run_script(main, __doc__)
