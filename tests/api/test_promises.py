"""What programs may rely on. These lists may grow; nothing may leave them."""

import everlearn


def test_the_public_names_are_all_there():
    promised = {"Learner", "EverlearnError", "InputError", "ForgettingError", "ScoreError"}
    promised |= {"Method", "LoraMethod", "LoraOptions", "load_router", "Regression", "UnknownNameError"}
    assert set(everlearn.__all__) == promised
    assert all(getattr(everlearn, name).__name__ == name for name in promised)


def test_a_learners_public_members_are_the_documented_ones():
    promised = "create open learn predict evaluate evaluate_suite status rollback forget export analyze model tokenizer"
    assert {name for name in vars(everlearn.Learner) if not name.startswith("_")} == set(promised.split()) | {
        "training",
        "relabel",
        "discover",
    }
