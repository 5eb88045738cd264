description: Halves of MATH and GSM8K in turn, MATH first
tasks:
  - benchmark: math-a
  - benchmark: gsm8k-a
  - benchmark: math-b
  - benchmark: gsm8k-b
