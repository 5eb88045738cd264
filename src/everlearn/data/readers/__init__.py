"""Step 1 of reading: from a file or an object in memory to a `Table`. Start at `sources.read_table`.

There is one module for each format. None of them knows about examples or decides what the labels are.
"""
