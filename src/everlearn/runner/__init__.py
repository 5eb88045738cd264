"""Learn whole streams: a single run (`run.py`), or a grid of runs that compares methods (`compare.py`)."""
