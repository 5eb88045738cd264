"""Learning whole streams: one run, or a grid of them."""
