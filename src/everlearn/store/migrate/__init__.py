"""What older formats stored, and the rules that they stored it under."""
