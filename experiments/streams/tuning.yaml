description: The last three tasks of standard-1, which hold its two hardest
tasks:
  - benchmark: amazon
  - benchmark: yahoo
  - benchmark: agnews
