"""Step 2 of reading: from a `Table` to examples. `reading.read_examples` calls these modules in order."""
