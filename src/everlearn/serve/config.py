"""The server's settings. They have their own module so that `--help` imports neither torch nor FastAPI."""

from dataclasses import dataclass

from everlearn.config import option


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    max_body_bytes: int = option(262_144, "largest request body that is accepted", low=1)
    max_new_tokens: int = option(4096, "most tokens in an answer; a higher max_tokens is lowered to it", low=1)
    max_queue: int = option(256, "requests that may wait; any more get 503", low=1)
    abstain: float | None = option(None, "share of in-scope inputs that may be answered `?` (default: 0.05)")
    max_batch: int = option(64, "most answers that are generated at once", low=1)
