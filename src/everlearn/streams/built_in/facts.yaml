description: Ten months of 50 facts, scored on reworded questions and as taught
tasks:
  - benchmark: facts-1
  - benchmark: facts-2
  - benchmark: facts-3
  - benchmark: facts-4
  - benchmark: facts-5
  - benchmark: facts-6
  - benchmark: facts-7
  - benchmark: facts-8
  - benchmark: facts-9
  - benchmark: facts-10
