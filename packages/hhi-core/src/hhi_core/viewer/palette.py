"""The colors that all viewers use, as 8-bit sRGB."""

Color = tuple[int, int, int]

# Adapted from Okabe and Ito's palette, which stays distinguishable under common color vision deficiencies.
_PERSON_COLORS = (
    *((240, 146, 48), (66, 146, 220), (20, 168, 128), (208, 124, 172), (236, 218, 80), (130, 130, 140)),
    *((150, 84, 52), (72, 64, 160)),
)
BACKGROUND_COLOR = (243, 243, 241)
GRID_COLOR = (200, 201, 202)
FOREGROUND_COLOR = (34, 37, 43)
MOVING_OBJECT_COLOR = (168, 156, 206)
STATIC_OBJECT_COLOR = (204, 203, 198)
CONTACT_COLOR = (220, 16, 32)
CONTACT_CONSTRAINT_COLOR = (40, 200, 70)


def get_person_color(person_index: int) -> Color:
    """Return the color of person `person_index`: orange, then blue. The colors repeat after eight people."""
    return _PERSON_COLORS[person_index % len(_PERSON_COLORS)]
