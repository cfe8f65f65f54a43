"""Models that the studio's tests register as entry points. They import no network, so the worker starts quickly."""

import json
import os
import time
from dataclasses import replace

import numpy as np

from hhi_core import InputError, Motion
from hhi_core.motion import ConstraintReport, concatenate_motions, merge_people
from hhi_core.motion.skeleton import load_standard_rest_joints
from hhi_core.studio import StudioModel


class FakePipeline:
    """People who stand `seed` metres along X. The caption of a clip with an object holds its arguments."""

    example_prompts = ("two people wait", "two people rest")

    def generate(self, prompt, *, seed, seconds=1, constraints=None, **object_options):
        match prompt:
            case "unknown":
                raise InputError("this model does not know it")
            case "slow":
                time.sleep(600)
            case "crash":
                os._exit(1)
        person = Motion.from_rest_pose(load_standard_rest_joints()).at(np.zeros(round(30 * seconds), int))
        motion = merge_people([person.moved(shift=(seed, 0, z)) for z in (0, 1)])
        # A clip that has reports is not refined.
        constraint_dicts = json.loads(constraints.read_text()) if constraints else [{"type": "loop"}]
        reports = [ConstraintReport(constraint, 0) for constraint in constraint_dicts]
        return replace(
            motion, captions=json.dumps(object_options) if object_options else prompt, constraint_reports=reports
        )

    def rollout(self, prompts, *, seconds, **options):
        clips = [
            self.generate(prompt, seconds=length, **options) for prompt, length in zip(prompts, seconds, strict=True)
        ]
        return replace(concatenate_motions(clips), constraint_reports=clips[0].constraint_reports)


PAIR_MODEL = StudioModel("Pair", "", lambda *_: FakePipeline(), has_rollout=True)
OBJECT_MODEL = StudioModel("Object", "", lambda *_: FakePipeline(), built_in_objects=("box",))
