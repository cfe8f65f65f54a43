from .live import LiveViewServer, TakeWriter, apply_stream_update
from .page import write_comparison_page
from .side_by_side import save_side_by_side
from .time_lapse import save_time_lapse

__all__ = [
    "LiveViewServer",
    "TakeWriter",
    "apply_stream_update",
    "save_side_by_side",
    "save_time_lapse",
    "write_comparison_page",
]
