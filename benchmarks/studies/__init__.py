"""Each module lists its studies in `STUDIES`, and imports optional packages only to measure."""
