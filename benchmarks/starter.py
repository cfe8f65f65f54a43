"""Measure whether a two-person model generates what its prompts ask for. These are the figures of the starters' cards.

uv run benchmarks/starter.py runs/data/actions --model dhvae    # a directory written by tools/build_starter_data.py
uv run benchmarks/starter.py runs/data/actions --only checks --split tuning --checkpoint runs/mine
"""

import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import combinations, cycle, islice, permutations
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import numpy as np
import tyro
from support.action_checks import ACTION_CHECKS, has_body_contact, passes_check
from support.action_classifiers import NearestNeighborClassifier, compute_pair_descriptor, compute_person_descriptor
from support.blind_sheets import write_blind_sheets
from support.pair_geometry import Pair

from dhvae import DHVAE
from hhi_core import InputError, Motion, metrics
from hhi_core.datasets import open_dataset
from hhi_core.datasets.directory import load_clip
from hhi_core.features import interhuman
from hhi_core.geometry.contact import iter_contact_candidates
from hhi_core.geometry.overlap import compute_overlap_volume
from hhi_core.learning import join_clauses, split_clauses
from hhi_core.settings import require
from hhi_core.terminal import JsonFlag, print_result, run_script
from intercmdm import InterCMDM

Split = Literal["reporting", "tuning"]
Section = Literal["checks", "reconstruction", "combinations", "actions", "physics", "diversity"]
MetricValues = dict[str, Any]

CHECK_SEED_COUNT = 16
MIN_PASS_COUNT = 13
ACTION_SEED_COUNT = 4
OVERLAP_CLIP_COUNTS = {"generated": 2, "training": 1}
"""The clips of each action whose meshes are intersected, which takes up to a second for each."""
MAX_REFERENCE_CLIPS = 16
"""The maximum number of training clips that are loaded for each two-person action."""
SEEDS: dict[Split, int] = {"tuning": 0, "reporting": 2027}
COMBINATION_TEMPLATES: dict[Split, tuple[str, ...]] = {
    "tuning": (join_clauses("{}", "{}"),),
    "reporting": ("a woman {} while a man {}", "one student {} and another {}", "a boy {} as his sister {}"),
}
PROMPTS_PATH = Path(__file__).parent / "support/everyday_prompts.toml"
CAPTURED_CLIP_MARKER = "@"
"""A captured clip is named TAKE@FRAME. The composed test clips are near-copies of training clips."""
FREE_PAIR_PREFIX = "solo_"


def sample_keyframes(motion: Motion) -> np.ndarray:
    """Return the canonical joints of `motion` at 40 evenly spaced frames, to compare clips of different lengths."""
    joints = interhuman.get_joint_positions(interhuman.LAYOUT.encode(motion)).numpy()
    return joints[:, np.linspace(0, joints.shape[1] - 1, 40).round().astype(int)]


def has_overlap(motion: Motion) -> bool:
    """Return whether `metrics.penetration_frequency` counts `motion`, without measuring the frames after the first."""
    volumes = (1000 * compute_overlap_volume(mesh_a, mesh_b) for _, mesh_a, mesh_b in iter_contact_candidates(motion))
    return any(volume > metrics.PENETRATION_THRESHOLD for volume in volumes)


def compute_percentage(outcomes: Iterable[Any]) -> float | None:
    """Return the percentage of true `outcomes`, or None if there are no outcomes."""
    values = [*map(bool, outcomes)]
    return round(100 * sum(values) / len(values), 1) if values else None


def format_counts(counts: Counter[str]) -> str:
    """Return `counts` as "name count" in descending order."""
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())


class StarterBenchmark:
    """The measurements of one model. Clips are generated and loaded once, on first use."""

    def __init__(self, model: DHVAE | InterCMDM, data_directory: Path, split: Split, options: dict[str, Any]) -> None:
        """`options` are keyword arguments of `model.generate`."""
        self.model = model
        self.split = split
        self.options = options
        self.entries_by_split = open_dataset(data_directory).splits
        self.entries_by_action = defaultdict(list)
        for entry in self.entries_by_split["train"]:
            self.entries_by_action[entry.name.partition("/")[0]].append(entry)
        self.actions = [action for action in self.entries_by_action if not action.startswith(FREE_PAIR_PREFIX)]
        self.rejected_prompts: set[str] = set()
        self._clips_by_action: dict[str, list[Motion]] = {}

    def load_training_clips(self, action: str) -> list[Motion]:
        """Return up to `MAX_REFERENCE_CLIPS` evenly spaced training clips of `action`."""
        if action not in self._clips_by_action:
            entries = self.entries_by_action[action]
            indices = np.linspace(0, len(entries), min(len(entries), MAX_REFERENCE_CLIPS), endpoint=False, dtype=int)
            self._clips_by_action[action] = [load_clip(entries[index]) for index in indices]
        return self._clips_by_action[action]

    def generate_groups[Key](self, prompts_by_key: dict[Key, list[str]], seed_offset: int) -> dict[Key, list[Motion]]:
        """Generate an unrefined clip for each prompt. A rejected prompt gives no clip, so it counts as a failure."""
        for prompt in {prompt for prompts in prompts_by_key.values() for prompt in prompts}:
            try:
                self.model.match_prompt(prompt)
            except InputError:
                self.rejected_prompts.add(prompt)
        requests = [
            (key, prompt)
            for key, prompts in prompts_by_key.items()
            for prompt in prompts
            if prompt not in self.rejected_prompts
        ]
        clips_by_key = {key: [] for key in prompts_by_key}
        if requests:
            keys, prompts = zip(*requests, strict=True)
            clips = self.model.generate(prompts, seed=SEEDS[self.split] + seed_offset, **self.options)
            for key, clip in zip(keys, clips, strict=True):
                clips_by_key[key].append(clip)
        return clips_by_key

    @cached_property
    def everyday_clips(self) -> dict[str, list[Motion]]:
        """The generated clips of the 20 everyday actions."""
        prompts_by_action = {}
        for action, table in tomllib.loads(PROMPTS_PATH.read_text()).items():
            captions = {caption for clip in self.load_training_clips(action) for caption in clip.captions}
            require(captions.isdisjoint(table["reporting"]), f"a reporting wording of {action} is a training caption")
            prompts_by_action[action] = list(islice(cycle(table[self.split]), CHECK_SEED_COUNT))
        return self.generate_groups(prompts_by_action, 0)

    @cached_property
    def action_clips(self) -> dict[str, list[Motion]]:
        """`ACTION_SEED_COUNT` generated clips of each two-person action's first caption."""
        captions = {action: self.load_training_clips(action)[0].captions[0] for action in self.actions}
        return self.generate_groups({action: [caption] * ACTION_SEED_COUNT for action, caption in captions.items()}, 1)

    def measure_checks(self) -> MetricValues:
        """Apply each geometric check to the generated clips and to the training clips of all 20 actions."""
        metric_values = {action: {} for action in ACTION_CHECKS}
        training_clips = {action: self.load_training_clips(action) for action in ACTION_CHECKS}
        for source, clips_by_action in (("generated", self.everyday_clips), ("training", training_clips)):
            pairs = [(action, Pair.from_motion(clip)) for action, clips in clips_by_action.items() for clip in clips]
            for check_name, row in metric_values.items():
                outcomes = [(action, passes_check(check_name, pair)) for action, pair in pairs]
                pass_counts = Counter(action for action, has_passed in outcomes if has_passed)
                clip_count = CHECK_SEED_COUNT if source == "generated" else len(clips_by_action[check_name])
                row[f"{source} passes"] = [pass_counts.pop(check_name, 0), clip_count]
                row[f"{source} false %"] = compute_percentage(
                    has_passed for action, has_passed in outcomes if action != check_name
                )
                row[f"{source} false passes"] = format_counts(pass_counts)
        passing_count = sum(row["generated passes"][0] >= MIN_PASS_COUNT for row in metric_values.values())
        return metric_values | {f"checks with {MIN_PASS_COUNT} or more passes": [passing_count, len(ACTION_CHECKS)]}

    def measure_reconstruction(self) -> MetricValues:
        """Measure the VAE's MPJPE on the held-out captured takes, and on one training clip of each action."""
        held_out_entries = [entry for entry in self.entries_by_split["test"] if CAPTURED_CLIP_MARKER in entry.name]
        require(bool(held_out_entries), "test.txt lists no captured take; build the data with build_starter_data.py")
        layout = self.model.layout
        metric_values = {}
        for name, clips in (
            ("held-out captured takes", map(load_clip, held_out_entries)),
            ("training clips", (self.load_training_clips(action)[0] for action in self.actions)),
        ):
            errors = [
                metrics.mpjpe(*map(layout.compute_joints, (features, self.model.reconstruct_features(features))))
                for features in map(layout.encode, clips)
            ]
            metric_values[name] = {"MPJPE in cm": round(100 * float(np.mean(errors)), 2), "clips": len(errors)}
        return metric_values

    def measure_combinations(self) -> MetricValues:
        """Classify each person of "one person X while the other Y", for X and Y that no training clip combines."""
        descriptors, labels, trained_combinations = [], [], set()
        for action, entries in self.entries_by_action.items():
            for clip in map(load_clip, entries if action.startswith(FREE_PAIR_PREFIX) else ()):
                pair = Pair.from_motion(clip)
                descriptors += map(compute_person_descriptor, (pair.actor, pair.partner))
                labels += (clauses := split_clauses(clip.captions[0]))
                trained_combinations.add(frozenset(clauses))
        require(bool(labels), f"the data has no {FREE_PAIR_PREFIX}* directory; build it with build_starter_data.py")
        classifier = NearestNeighborClassifier(descriptors, labels)
        withheld_combinations = [
            clauses for clauses in permutations(sorted(set(labels)), 2) if set(clauses) not in trained_combinations
        ]
        templates = cycle(COMBINATION_TEMPLATES[self.split])
        prompts = {clauses: [next(templates).format(*clauses)] for clauses in withheld_combinations}
        correct_count, confusions = 0, Counter()
        for clauses, clips in self.generate_groups(prompts, 2).items():
            for pair in map(Pair.from_motion, clips):
                predictions = [
                    classifier.classify(compute_person_descriptor(person)) for person in (pair.actor, pair.partner)
                ]
                correct_count += tuple(predictions) == clauses
                confusions.update(f"{x} as {y}" for x, y in zip(clauses, predictions, strict=True) if x != y)
        return {
            "clips that show both actions": [correct_count, len(prompts)],
            "% that show both actions": round(100 * correct_count / max(len(prompts), 1), 1),
            "% by chance": round(100 * classifier.chance_rate**2, 2),
            "classifier on one person of a training clip, leave-one-out %": round(
                100 * classifier.compute_leave_one_out_accuracy(), 1
            ),
            "errors": format_counts(confusions),
        }

    def measure_actions(self) -> MetricValues:
        """Classify the clips of every two-person action by the nearest training clip."""
        references = [(action, clip) for action in self.actions for clip in self.load_training_clips(action)]
        classifier = NearestNeighborClassifier(
            [compute_pair_descriptor(Pair.from_motion(clip)) for _, clip in references],
            [action for action, _ in references],
        )
        correct_counts, confusions = {}, {}
        for action, clips in self.action_clips.items():
            predictions = Counter(
                classifier.classify(compute_pair_descriptor(Pair.from_motion(clip))) for clip in clips
            )
            correct_counts[action] = predictions.pop(action, 0)
            if correct_counts[action] < ACTION_SEED_COUNT:
                confusions[action] = {
                    "recognised": [correct_counts[action], ACTION_SEED_COUNT],
                    "classified as": format_counts(predictions),
                }
        metric_values = {}
        captured_actions = [
            action for action in self.actions if CAPTURED_CLIP_MARKER in self.entries_by_action[action][0].name
        ]
        for name, actions in (("all actions", self.actions), ("captured actions", captured_actions)):
            counts = [correct_counts[action] for action in actions]
            metric_values[name] = {
                "clips recognised": [sum(counts), ACTION_SEED_COUNT * len(counts)],
                "actions recognised in most seeds": [
                    sum(2 * count > ACTION_SEED_COUNT for count in counts),
                    len(counts),
                ],
            }
        return metric_values | {
            "% by chance": round(100 * classifier.chance_rate, 1),
            "classifier on training clips, leave-one-out %": round(
                100 * classifier.compute_leave_one_out_accuracy(), 1
            ),
            **confusions,
        }

    def measure_physics(self) -> MetricValues:
        """Measure the skating, foot clearance and overlap of unrefined clips and of their actions' training clips."""
        generated_clips = {action: clips for action, clips in self.action_clips.items() if clips}
        training_clips = {action: self.load_training_clips(action) for action in generated_clips}
        contact_free_actions = [
            action
            for action, clips in training_clips.items()
            if 2 * sum(has_body_contact(Pair.from_motion(clip)) for clip in clips) < len(clips)
        ]
        metric_values, mean_skating = {}, {}
        for source, clips_by_action in (("generated", generated_clips), ("training", training_clips)):
            # Each action has equal weight, as it does in training.
            mean_skating[source] = np.mean(
                [np.mean([*map(metrics.foot_skating, clips)]) for clips in clips_by_action.values()]
            )
            clearances = np.concatenate(
                [metrics.foot_clearance(clip) for clips in clips_by_action.values() for clip in clips]
            )
            overlaps = [
                (action, has_overlap(clip))
                for action in contact_free_actions
                for clip in clips_by_action[action][: OVERLAP_CLIP_COUNTS[source]]
            ]
            metric_values[source] = {
                "skating in m/s": round(float(mean_skating[source]), 3),
                "median foot clearance in cm": round(100 * float(np.median(clearances)), 1),
                "% overlapping without body contact": compute_percentage(
                    is_overlapping for _, is_overlapping in overlaps
                ),
                "overlapping clips": format_counts(
                    Counter(action for action, is_overlapping in overlaps if is_overlapping)
                ),
            }
        # Encoding moves the floor to the lowest joint, which changes the frames that count as grounded.
        layout = self.model.layout
        encoded_skating = np.mean(
            [
                np.mean([metrics.foot_skating(layout.compute_joints(layout.encode(clip)), clip.fps) for clip in clips])
                for clips in training_clips.values()
            ]
        )
        return metric_values | {
            "skating, generated / training": round(float(mean_skating["generated"] / mean_skating["training"]), 2),
            "skating, generated / training in the model's features": round(
                float(mean_skating["generated"] / encoded_skating), 2
            ),
            "actions without body contact": [len(contact_free_actions), len(generated_clips)],
        }

    def measure_diversity(self) -> MetricValues:
        """Measure the MPJPE between seeds, and to the nearest training clip of the action, for the everyday actions."""
        seed_distances, training_distances = [], []
        for action, clips in self.everyday_clips.items():
            keyframes = [*map(sample_keyframes, clips[:ACTION_SEED_COUNT])]
            references = [*map(sample_keyframes, self.load_training_clips(action))]
            seed_distances += [metrics.mpjpe(*pair) for pair in combinations(keyframes, 2)]
            training_distances += [
                min(metrics.mpjpe(sample, reference) for reference in references) for sample in keyframes if references
            ]
        return {
            "cm between seeds": round(100 * float(np.mean(seed_distances)), 1),
            "cm to the nearest training clip": round(100 * float(np.mean(training_distances)), 1),
        }


def format_value(value: Any) -> str:
    """Format a metric value: a scalar, a [count, total] list, or a dictionary of those without its empty texts."""
    if isinstance(value, dict):
        return "; ".join(f"{name}: {format_value(item)}" for name, item in value.items() if item != "")
    return "{} of {}".format(*value) if isinstance(value, list) else str(value)


def main(
    data: tyro.conf.Positional[Path],
    model_name: Annotated[Literal["dhvae", "intercmdm"], tyro.conf.arg(name="model")] = "dhvae",
    checkpoint: str | None = None,
    split: Split = "reporting",
    only: Sequence[Section] = get_args(Section),
    guidance: float | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    sheets: Path | None = None,
    as_json: JsonFlag = False,
) -> None:
    """Print the model card's metrics for `checkpoint`.

    Args:
        data: The captioned clip directory that the model was trained on.
        checkpoint: By default the starter.
        split: The wordings and seeds. Select models and settings on `tuning`, and publish `reporting`.
        only: The sections to measure.
        guidance: By default the checkpoint's.
        steps: The number of sampling steps. By default the checkpoint's.
        seconds: By default each action's own duration.
        sheets: A new directory for shuffled contact sheets of the first clip of each everyday action, and their key.
    """
    require(sheets is None or not sheets.exists(), f"{sheets} exists; give a new directory for --sheets")
    model = (DHVAE if model_name == "dhvae" else InterCMDM).from_pretrained(checkpoint)
    benchmark = StarterBenchmark(model, data, split, {"guidance": guidance, "steps": steps, "seconds": seconds})
    results = {section: getattr(benchmark, f"measure_{section}")() for section in only}
    if sheets is not None:
        write_blind_sheets([(action, clips[0]) for action, clips in benchmark.everyday_clips.items() if clips], sheets)
    lines = [
        line
        for section, metric_values in results.items()
        for line in (f"{section}:", *(f"  {name}: {format_value(value)}" for name, value in metric_values.items()))
    ]
    rejected_prompts = sorted(benchmark.rejected_prompts)
    lines += [f"rejected prompt: {prompt}" for prompt in rejected_prompts]
    print_result(results | {"rejected_prompts": rejected_prompts}, "\n".join(lines), as_json)


if __name__ == "__main__":
    run_script(main, __doc__)
