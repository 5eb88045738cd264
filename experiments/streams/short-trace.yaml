description: TRACE with answers of at most 64 tokens
tasks:
  - {benchmark: c-stance, max_new_tokens: 8}
  - {benchmark: fomc, max_new_tokens: 8}
  - {benchmark: meetingbank, max_new_tokens: 64}
  - {benchmark: py150, max_new_tokens: 32}
  - {benchmark: scienceqa, max_new_tokens: 16}
  - {benchmark: numglue-cm, max_new_tokens: 12}
  - {benchmark: numglue-ds, max_new_tokens: 12}
  - {benchmark: 20minuten, max_new_tokens: 64}
