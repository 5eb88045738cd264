description: Two classification tasks of short texts
tasks:
  - benchmark: sst-2
  - benchmark: agnews
