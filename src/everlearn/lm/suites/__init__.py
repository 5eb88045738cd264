"""Suites of general ability, such as MMLU and GSM8K, scored through lm-evaluation-harness ("the harness")."""
