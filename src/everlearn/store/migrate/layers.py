"""Which layers got adapters under `layer_rule` 1, that of format 1.

This module imports torch, so only code that loads a model may import it.
"""

from everlearn.models.layers import CURRENT_RULE, LayerRule

# Experts and their routers were adapted too, and DeepSeek's latent projections did not count as queries and values.
_RULE_1 = LayerRule(
    excluded=frozenset(),
    query_or_value=frozenset(
        {"q", "v", "q_proj", "v_proj", "c_attn", "qkv_proj", "query_key_value", "in_proj_qkv", "Wqkv"}
    ),
)


def layer_rule(version: int) -> LayerRule:
    """Return the rule that a learner's stored `layer_rule` refers to."""
    return _RULE_1 if version == 1 else CURRENT_RULE
