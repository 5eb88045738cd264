"""Step 2 of reading: from a `Table` to examples. `reading.read_examples` calls these modules in this order:

1. `columns` and `chat_columns` decide the role of each column.
2. `describe` starts a `Draft` with an account of that choice.
3. `rows` adds one example to the draft for each row, using `chat` for chats.
4. `answers` leaves out unusable rows, and decides between free text, one label and several labels.
"""
