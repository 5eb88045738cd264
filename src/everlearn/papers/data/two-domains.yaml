description: Two unrelated tasks of TRACE
tasks:
  - benchmark: scienceqa
  - benchmark: meetingbank
