"""Tests of plain-directory datasets and `ClipTensorDataset`."""

import errno
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from hhi_core import InputError
from hhi_core.augmentation import AugmentationConfig
from hhi_core.datasets import check_dataset, open_dataset
from hhi_core.datasets.directory import load_clip
from hhi_core.datasets.tensor_dataset import ClipTensorDataset
from hhi_core.evaluation.two_person.submissions import read_submission
from hhi_core.features import interhuman
from hhi_core.motion.skeleton import JOINT_INDEX, STANDARD_SKELETON

CPU = torch.device("cpu")


def test_open_dataset_finds_clips_captions_and_splits(tmp_path, make_pair):
    (tmp_path / "dance").mkdir()
    for name in ("Bow", "hug", "dance/one"):
        make_pair().save(tmp_path / f"{name}.npz")
    for name in ("wave_A.bvh", "wave_b.BVH", "._hug.npz", "notes.md"):
        (tmp_path / name).touch()
    (tmp_path / "bow.txt").write_bytes("\ufeff they\tbow \r\n\r\nthey bow again".encode())
    (tmp_path / "val.txt").write_text("Dance\\one\n")
    (tmp_path / "test.txt").write_text("wave")
    splits = open_dataset(tmp_path).splits
    assert [load_clip(clip).captions for clip in splits["train"]] == [
        ("they bow", "they bow again"),
        make_pair().captions,
    ]
    assert [(clip.name, clip.group) for clip in splits["val"]] == [("dance/one", "dance")]
    assert [Path(path).name for path in splits["test"][0].files] == ["wave_A.bvh", "wave_b.BVH"]


@pytest.mark.parametrize("denied_function", ["scandir", "stat"])
def test_unreadable_directory_raises_input_error(tmp_path, monkeypatch, denied_function):
    for name in ("open", "closed"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "clip.npz").touch()
    original_function = getattr(os, denied_function)

    # File permissions do not apply to the root user, so the error is injected.
    def deny_access(path, **options):
        if str(path).startswith(str(tmp_path / "closed")):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return original_function(path, **options)

    monkeypatch.setattr(os, denied_function, deny_access)
    with pytest.raises(InputError, match=r"cannot read .*closed.*Permission denied"):
        open_dataset(tmp_path)


def test_default_validation_split_is_a_tenth_of_non_test_clips(tmp_path):
    for index in range(30):
        (tmp_path / f"{index}.npz").touch()
    (tmp_path / "test.txt").write_text("\n".join(map(str, range(10))))
    splits = open_dataset(tmp_path).splits
    assert [len(splits["train"]), len(splits["val"]), len(splits["test"])] == [18, 2, 10]
    assert all(int(clip.name) >= 10 for clip in splits["train"] + splits["val"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no clips"),
        ({"hug_a.bvh": ""}, "hug_b.bvh"),
        ({"a.npz": "", "val.txt": "b"}, "names 'b'"),
        ({"a.npz": "", "b.npz": "", "val.txt": "b", "test.txt": "b"}, "in both"),
    ],
)
def test_invalid_directory_error_names_cause(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path)


def test_invalid_clip_error_names_clip(tmp_path, make_pair):
    motion_by_message = {
        "no caption": replace(make_pair(), captions=()),
        "two people": make_pair().select(0),
        "half a second": make_pair(frame_count=5),
    }
    for message, motion in motion_by_message.items():
        motion.save(tmp_path / "odd.npz")
        with pytest.raises(InputError, match=f"clip odd: .*{message}"):
            ClipTensorDataset(open_dataset(tmp_path), "train", CPU)


def test_augmented_features_match_mirrored_swapped_and_cropped_motions(tmp_path, make_pair):
    short_motion = make_pair(0, 20, heading=40)
    long_motion = make_pair(1, 50)
    short_motion.save(tmp_path / "a.npz")
    long_motion.save(tmp_path / "b.npz")
    dataset = ClipTensorDataset(open_dataset(tmp_path), "train", CPU)
    flip_flags = torch.tensor([[1, 0], [0, 1], [1, 1]]).bool()
    augmented_clips = dataset.augment_clips(
        torch.tensor([0, 0, 1]), torch.Generator(), AugmentationConfig(), max_frames=30, flip_flags=flip_flags
    )
    assert augmented_clips.lengths.tolist() == [19, 19, 30]
    expected_motions = [short_motion.mirror(), short_motion.select(1, 0), long_motion.crop(0, 31).mirror().select(1, 0)]
    for features, length, motion in zip(
        augmented_clips.features, augmented_clips.lengths, expected_motions, strict=True
    ):
        torch.testing.assert_close(features[:, :length], interhuman.LAYOUT.encode(motion), atol=1e-5, rtol=0)
    assert dataset.get_captions(0, is_mirrored=True) == ["two people wave their right arms"]


def test_balanced_sampling_weights_groups_equally(tmp_path, make_pair):
    (tmp_path / "many").mkdir()
    for name in ("alone", "many/a", "many/b", "many/c"):
        make_pair().save(tmp_path / f"{name}.npz")
    dataset = ClipTensorDataset(open_dataset(tmp_path), "train", CPU)
    for balance_groups, expected_fraction in ((True, 0.5), (False, 0.25)):
        clip_indices = dataset.sample_batch(4000, torch.Generator().manual_seed(0), balance_groups=balance_groups)
        assert (clip_indices == 0).float().mean() == pytest.approx(expected_fraction, abs=0.03)


@pytest.mark.parametrize(
    ("augmentation", "max_frames", "expected_variant_count"),
    [
        (AugmentationConfig(), 19, 4),
        (AugmentationConfig(mirror=False), 19, 2),
        (AugmentationConfig(swap=False), 19, 2),
        (AugmentationConfig(mirror=False, swap=False, random_window=True), 19, 1),
        (AugmentationConfig(mirror=False, swap=False, random_window=True), 18, 4),
        (AugmentationConfig(mirror=False, swap=False, resize=0.1), 19, 4),
    ],
)
def test_training_frames_omit_only_duplicate_variants(
    tmp_path, make_pair, augmentation, max_frames, expected_variant_count
):
    make_pair(0, 20).save(tmp_path / "a.npz")
    dataset = ClipTensorDataset(open_dataset(tmp_path), "train", CPU)
    (frames,) = dataset.iter_training_frames(torch.Generator().manual_seed(0), augmentation, max_frames=max_frames)
    assert len(frames) == expected_variant_count * 2 * max_frames
    all_variants = dataset.augment_clips(
        torch.zeros(4, dtype=torch.long),
        torch.Generator().manual_seed(0),
        augmentation,
        max_frames=max_frames,
        flip_flags=torch.tensor([[0, 0], [1, 0], [0, 1], [1, 1]]).bool(),
    )
    torch.testing.assert_close(frames.mean(dim=0), all_variants.features.mean(dim=(0, 1, 2)))


def test_implausible_stored_clip_fails_check_but_can_be_scored(tmp_path, make_pair):
    motion = make_pair()
    rotations = motion.rotations.copy()
    rotations[0, :, JOINT_INDEX["left_hip"]] = np.diag([-1, 1, -1]) @ rotations[0, :, JOINT_INDEX["left_hip"]]
    offsets = STANDARD_SKELETON.compute_offsets(motion.rest_joints)[:, None].repeat(motion.num_frames, axis=1)
    offsets[:, :, 0] = motion.joints[:, :, 0]
    joints = STANDARD_SKELETON.compute_positions(offsets, STANDARD_SKELETON.to_world(rotations))
    replace(motion, joints=joints, rotations=rotations).save(tmp_path / "reversed.npz")
    motion.save(tmp_path / "sound.npz")
    (problem,) = (problem for problem in check_dataset(tmp_path)[2] if problem.is_fatal)
    assert problem.message.startswith("clip reversed:") and "left" in problem.message
    assert len(ClipTensorDataset(open_dataset(tmp_path, check_anatomy=False), "train", CPU)) == 2
    with pytest.raises(InputError, match="clip reversed:"):
        ClipTensorDataset(open_dataset(tmp_path), "train", CPU)
    assert read_submission(tmp_path, interhuman.LAYOUT).names == ["reversed", "sound"]
