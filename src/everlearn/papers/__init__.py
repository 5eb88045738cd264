"""Regenerates the tables and figures of the SPARTA and CP-Rank papers. It is a thin layer over `compare` and `report`.

Each item is declared in `data/` as a table, whose every cell names some runs and one measure of them. `items` reads
those files, `jobs` turns cells into runs at a scale, and `measures` reads the values. `output` and `charts` show them.
"""
