from .models import StudioModel

__all__ = ["StudioModel"]
