"""What programs may rely on. These lists may grow; nothing may leave them."""

import everlearn


def test_the_public_names_are_all_there():
    promised = {"Learner", "EverlearnError", "InputError", "ForgettingError", "ScoreError"}
    promised |= {"Method", "LoraMethod", "LoraOptions", "load_router"}
    assert set(everlearn.__all__) == promised
    assert all(getattr(everlearn, name).__name__ == name for name in promised)
