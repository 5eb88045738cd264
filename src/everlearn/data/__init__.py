"""Turns a user's file into a task that can be trained and scored. The steps run in one direction:

1. `readers/`: a file, or an object in memory, becomes a `Table` of raw cells.
2. `examples/`: the table becomes `Example`s, with labels or free-text answers. `reading.py` runs steps 1 and 2.
3. `user_task.py`: the examples get a `TaskSpec`, which says how they are prompted and scored.
4. `splits.py`: some of them are held out, which gives a `Task`.
"""
