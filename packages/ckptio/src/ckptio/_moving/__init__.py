"""Move weights in and out: `load_into` and `export`, from whatever checkpoint a path names."""
