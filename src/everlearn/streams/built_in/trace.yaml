description: TRACE's eight tasks of stance, summaries, code, science and arithmetic
tasks:
  - benchmark: c-stance
  - benchmark: fomc
  - benchmark: meetingbank
  - benchmark: py150
  - benchmark: scienceqa
  - benchmark: numglue-cm
  - benchmark: numglue-ds
  - benchmark: 20minuten
