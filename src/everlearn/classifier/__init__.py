"""The backend of the method `analytic`: ridge heads on a frozen sentence encoder, after ACIL, RanPAC and KLDA.

A head is solved from running sums over its rows, so learning month by month gives exactly the model that learning
everything at once would, and a row can be taken out again. `backend.py` is the place to start reading.
"""
