"""The backend of every method that trains a language model. `backend.py` is the place to start reading."""
