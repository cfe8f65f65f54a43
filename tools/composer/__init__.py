"""Compose two-person clips from single-person motion, as the recipes in `recipes/*.toml` specify."""
