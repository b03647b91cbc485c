"""Where workers run: as local processes, or in Ray actors."""
