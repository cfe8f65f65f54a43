"""The materials and texture coordinates of a character's body, for drawing."""

import io
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from hhi_core.errors import InputError

MAX_TEXTURE_SIDE = 8192


@dataclass(frozen=True, eq=False)
class Material:
    """The base color of a glTF material. Textures repeat, and their origin is the top left corner."""

    base_color: tuple[float, float, float, float] = (1.0, 1.0, 1.0, 1.0)
    """The linear RGBA factor that multiplies the texture."""
    image: bytes | None = None
    """The base color texture as a PNG, JPEG or WebP file."""
    alpha_cutoff: float = 0.0
    """A point whose alpha is below this is invisible. It is 0 for an opaque material."""

    def decode_texture(self, max_side: int) -> Image.Image | None:
        """Return `image` as RGBA, or RGB for an opaque material, with sides of at most `max_side` pixels."""
        if self.image is None:
            return None
        try:
            with Image.open(io.BytesIO(self.image), formats=("PNG", "JPEG", "WEBP")) as image:
                if max(image.size) > MAX_TEXTURE_SIDE:
                    raise ValueError(f"a side is over the limit of {MAX_TEXTURE_SIDE} pixels")
                texture = image.convert("RGBA" if self.alpha_cutoff else "RGB")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"cannot decode a character's texture ({error}); export it again as PNG") from None
        texture.thumbnail((max_side, max_side), Image.Resampling.BOX)
        return texture


@dataclass(frozen=True, eq=False)
class Appearance:
    """How to color the surface of a `Body`."""

    materials: tuple[Material, ...]
    face_materials: Int[np.ndarray, " faces"]
    """Each face's index into `materials`, in ascending order."""
    uvs: Float[np.ndarray, "vertices 2"]
    vertex_colors: Float[np.ndarray, "vertices 3"]
    """Linear RGB factors that multiply the material's color."""
