"""Reads a pandas DataFrame."""

from typing import Any

from everlearn.data.limits import MAX_CELLS, MAX_ROWS, check_limit
from everlearn.data.table import Table


def read_dataframe(frame: Any) -> Table:
    check_limit(len(frame), MAX_ROWS, "rows")
    check_limit(frame.size, MAX_CELLS, "cells")
    frame = frame.astype(object).where(frame.notna(), None)  # NaN, NaT and NA all become None
    rows = list(enumerate(frame.itertuples(index=False, name=None), 1))
    return Table(columns=[str(name) for name in frame.columns], rows=rows, details={"format": "DataFrame"})
