"""Which stage answers an input. Scoring, `predict`, the server, `model()` and an exported router all ask here."""

from everlearn.components.routing.features import Features, Reader
from everlearn.components.routing.profile import Profile, fit_profile
from everlearn.components.routing.router import ABSTAIN, Route, RoutedStage, Router

__all__ = ["ABSTAIN", "Features", "Profile", "Reader", "Route", "RoutedStage", "Router", "fit_profile"]
