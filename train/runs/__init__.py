"""A run on disk: its record, its folder, resuming it, and reading those of earlier formats."""
