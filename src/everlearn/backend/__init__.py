"""The interface between `Learner` and its two backends, and the code that both backends share.

`classifier/` fits ridge heads on a frozen sentence encoder, and `lm/` trains a language model. A backend reads the
learner's folder and returns values. Only `Learner` writes to it.
"""
