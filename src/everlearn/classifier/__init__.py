"""What a stage does where the method solves for a head: its rows, its sums, its scores and its erasure."""
