"""Route, then answer."""
