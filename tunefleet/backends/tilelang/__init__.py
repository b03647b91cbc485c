"""The TileLang backend. Only `backend` and `carver` can be imported without TileLang."""
