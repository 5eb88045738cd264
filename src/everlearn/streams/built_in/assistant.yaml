description: Four skills of a chat model, scored exactly; two are generated
tasks:
  - benchmark: slots
  - benchmark: intent
  - benchmark: calls
  - benchmark: passive
