"""Bake the materials of a character into one color per face, for the software renderers."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from hhi_core.body import Appearance, Body
from hhi_core.viewer.palette import Color
from hhi_core.viewer.simplify import cluster_vertices

# A coarse mesh is subdivided up to this many faces, so that its texture is visible. A denser one is simplified.
_MAX_SUBDIVIDED_FACES = 30_000
_MAX_FACES = 150_000
_CELL_SIZE = 0.008
_TEXTURE_SIDE = 512
_GAMMA = 2.2


def _sample_colors(
    appearance: Appearance, material_indices: np.ndarray, uvs: Float[np.ndarray, "faces 2"]
) -> Float[np.ndarray, "faces 4"]:
    """Return the linear color of each material at `uvs`, and its alpha minus the material's cutoff."""
    colors = np.ones((len(uvs), 4), np.float32)
    for material_index, material in enumerate(appearance.materials):
        mask = material_indices == material_index
        if (texture := material.decode_texture(_TEXTURE_SIDE)) is not None:
            columns, rows = (uvs[mask] % 1 * texture.size).astype(int).T
            texels = np.asarray(texture.convert("RGBA"))[rows % texture.height, columns % texture.width]
            colors[mask] = (texels / 255) ** [_GAMMA, _GAMMA, _GAMMA, 1]
        colors[mask] = colors[mask] * material.base_color - [0, 0, 0, material.alpha_cutoff]
    return colors


@lru_cache(maxsize=4)
def bake_face_colors(body: Body) -> tuple[Body, UInt8[np.ndarray, "faces 3"] | None]:
    """Return `body`, remeshed and without transparent faces, and the sRGB color of each face.

    A body that has no appearance is returned unchanged, with None.
    """
    from trimesh.remesh import subdivide

    if (appearance := body.appearance) is None:
        return body, None
    vertex_materials = np.zeros((len(body.vertices), 1), np.float32)
    vertex_materials[body.faces, 0] = appearance.face_materials[:, None]
    attributes = np.hstack([body.vertices, appearance.uvs, appearance.vertex_colors, vertex_materials, body.weights])
    faces = body.faces
    is_simplified = len(faces) > _MAX_FACES
    if is_simplified:
        faces = cluster_vertices(body.vertices, faces, _CELL_SIZE * float(np.ptp(body.vertices[:, 1])) / 1.75)
    while 0 < 4 * len(faces) <= _MAX_SUBDIVIDED_FACES:
        attributes, faces = subdivide(attributes, faces)[:2]
    # The corners of a simplified face may lie on different texture islands.
    face_attributes = attributes[faces[:, 0], 3:9] if is_simplified else attributes[faces, 3:9].mean(axis=1)
    colors = _sample_colors(appearance, face_attributes[:, 5].round(), face_attributes[:, :2])
    is_visible = (colors[:, 3] >= 0) | (colors[:, 3] < 0).all()
    srgb_colors = 255 * (colors[:, :3] * face_attributes[:, 2:5]).clip(0, 1) ** (1 / _GAMMA)
    vertex_indices, faces = np.unique(faces[is_visible], return_inverse=True)
    attributes = attributes[vertex_indices].astype(np.float32)
    baked_body = replace(body, vertices=attributes[:, :3], faces=faces, weights=attributes[:, 9:], appearance=None)
    return baked_body, srgb_colors[is_visible].round().astype(np.uint8)


def quantize_colors(
    colors: UInt8[np.ndarray, "faces 3"], max_count: int
) -> tuple[list[Color], UInt8[np.ndarray, " faces"]]:
    """Return up to `max_count` colors that approximate `colors`, and the index of each one's approximation."""
    image = Image.fromarray(colors[None]).quantize(max_count, Image.Quantize.MAXCOVERAGE)
    return [*map(tuple, np.reshape(image.getpalette() or [], (-1, 3)).tolist())], np.asarray(image)[0]
