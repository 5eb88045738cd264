description: Halves of GSM8K and MATH in turn, GSM8K first
tasks:
  - benchmark: gsm8k-a
  - benchmark: math-a
  - benchmark: gsm8k-b
  - benchmark: math-b
