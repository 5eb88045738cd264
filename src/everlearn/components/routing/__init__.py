"""Chooses which stage's adapter answers an input. Scoring, prediction, serving and exports all use this router.

features.py embeds a message, and profile.py holds each stage's statistics. Three models are solved from those:
discriminant.py finds the nearest label, scope.py detects out-of-scope input, and recall.py recognises trained rows.
inputs.py decides which part of a chat to embed, and router.py combines them all.
"""

from everlearn.components.routing.features import FeatureExtractor, Features
from everlearn.components.routing.profile import Profile, fit_profile
from everlearn.components.routing.router import Route, Router
from everlearn.components.routing.stage import RoutedStage, unpack_stage
from everlearn.components.routing.stored import read_routed_stages

__all__ = [
    "FeatureExtractor",
    "Features",
    "Profile",
    "Route",
    "RoutedStage",
    "Router",
    "fit_profile",
    "read_routed_stages",
    "unpack_stage",
]
