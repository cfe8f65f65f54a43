"""File names for the downloads of a page."""

import re
import unicodedata

_MAX_STEM_LENGTH = 48


def text_to_file_stem(text: str) -> str:
    """Return a short file stem of the lower-case ASCII words in `text`, which needs no quoting, or "clip"."""
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    return "-".join(re.findall("[a-z0-9]+", ascii_text))[:_MAX_STEM_LENGTH].rstrip("-") or "clip"
