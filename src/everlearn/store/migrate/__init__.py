"""Everything that is known about formats 1 and 2. No other package branches on a learner's format.

- `records.py` and `tensors.py` read old files as current ones, in memory.
- `upgrade.py` moves an old folder to the current layout, at its first write.
- `text.py`, `wrapping.py`, `encoder.py`, `router_encoder.py` and `layers.py` keep the rules that old stages were
  trained under, so that their answers never change.
- `rows.py` recognises the rows that old stages stored under other hashes, or under none.
"""
