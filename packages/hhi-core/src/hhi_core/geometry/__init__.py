"""Contact and overlap between surfaces."""
