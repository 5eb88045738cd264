"""General ability, through lm-evaluation-harness."""
