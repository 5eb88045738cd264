description: The two skills of the assistant stream that have the most room to improve
tasks:
  - benchmark: slots
  - benchmark: intent
