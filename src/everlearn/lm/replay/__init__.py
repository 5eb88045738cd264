"""Generative replay: rehearsing earlier tasks without keeping their rows, after LAMOL and SSR.

1. After a task is learned, `generator.py` trains a small LoRA to write inputs like the task's. It is kept in private/.
2. Before a later task, `sampling.py` draws inputs from each generator, and drops copies of real rows.
3. The model as it was just after that old task answers them. Its token distributions become soft targets.

Generated text exists only in memory.
"""
