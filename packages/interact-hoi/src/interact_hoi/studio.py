"""The entry point through which `hhi studio` finds InterAct."""

import interact_hoi
from hhi_core.studio import StudioModel
from interact_hoi.objects import BUILT_IN_OBJECTS

STUDIO_MODEL = StudioModel(
    title="InterAct",
    summary="One person and an object.",
    load_pipeline=lambda checkpoint, device: interact_hoi.InterAct.from_pretrained(checkpoint, device=device),
    person_count=1,
    built_in_objects=tuple(BUILT_IN_OBJECTS),
)
