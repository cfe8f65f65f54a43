"""The entry point through which `hhi studio` finds DHVAE."""

import dhvae
from hhi_core.studio import StudioModel

STUDIO_MODEL = StudioModel(
    title="DHVAE",
    summary="Two people, one action.",
    load_pipeline=lambda checkpoint, device: dhvae.DHVAE.from_pretrained(checkpoint, device=device),
)
