description: The skills of the assistant stream, in the opposite order
tasks:
  - benchmark: passive
  - benchmark: calls
  - benchmark: intent
  - benchmark: slots
