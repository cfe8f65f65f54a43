"""The entry point through which `hhi studio` finds InterCMDM."""

import intercmdm
from hhi_core.studio import StudioModel

STUDIO_MODEL = StudioModel(
    title="InterCMDM",
    summary="Two people, a sequence of actions of any length.",
    load_pipeline=lambda checkpoint, device: intercmdm.InterCMDM.from_pretrained(checkpoint, device=device),
    has_rollout=True,
)
