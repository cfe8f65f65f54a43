"""The layouts in which models see motion."""
