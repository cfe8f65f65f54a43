"""Constraints on paths, joints, contacts, poses and loops: their files, the steering of a model, and the solver."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
