"""What users already have, as sources: arrays, tables, images and archives. Start at `opening`."""
