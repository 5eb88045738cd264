"""generative-replay: one LoRA for all tasks, which rehearses generated inputs of the earlier ones.

The rehearsal is the option `generative_replay`, which any method with shared weights can take, and is implemented in
`lm/replay/`. This method is plain LoRA with that option on, and with enough capacity for several skills.
"""

from dataclasses import dataclass
from typing import Literal

from everlearn.config import option
from everlearn.methods.base import GENERATIVE_REPLAY_HELP
from everlearn.methods.lora import LoraOptions, SeqLora


@dataclass(frozen=True, kw_only=True)
class GenerativeReplayOptions(LoraOptions):
    generative_replay: int | None = option(None, GENERATIVE_REPLAY_HELP, low=0)
    rehearsal: float | None = option(
        None,
        "rehearsal examples of the base model's replies per training example (default: 0.25 on a chat model)",
        low=0,
        high=4,
    )
    targets: Literal["qv", "all"] = option("all", "adapt the query and value projections, or all linear layers")
    rank: int = option(16, "rank of the LoRA that all tasks share", low=1, high=4096)
    scale: float = option(2.0, "multiplies B·A; in PEFT, lora_alpha / r", low=1e-6)


class GenerativeReplay(SeqLora):
    """Trains one LoRA on each task in turn, while rehearsing generated inputs of the earlier tasks."""

    Options = GenerativeReplayOptions
    small_t5_rate = 2e-3
