"""The usual names of the columns that hold inputs and answers, as `normalize_name` spells them."""

import hashlib
import re
from typing import Any

CHAT_NAMES = ("messages", "conversations", "conversation", "chat")
TEXT_NAMES = (
    *("text", "input", "prompt", "question", "instruction", "sentence", "utterance", "query", "message"),
    *("body", "content", "description", "review", "comment", "ticket", "tweet", "document", "article"),
    *("problem", "inputs", "input_text", "source_text", "ticket_text", "review_text", *CHAT_NAMES),
)
LABEL_NAMES = (
    *("label", "labels", "class", "category", "intent", "sentiment", "topic", "tag"),
    *("label_text", "label_name"),
)
PLURAL_NAMES = ("classes", "categories", "intents", "topics", "tags", "cats")
"""These often stand beside the real label, so they are the answers only if no column is in `ANSWER_NAMES`."""
ANSWER_NAMES = (
    *LABEL_NAMES,
    *("answer", "output", "completion", "response", "target", "reply", "summary", "solution"),
    *("targets", "output_text", "target_text"),
)
MEDIA_NAMES = ("images", "image", "videos", "video", "audios", "audio")


def normalize_name(name: Any) -> str:
    """Reduce a column's name to lower-case words joined by underscores: "Ticket Text:" gives "ticket_text"."""
    return "_".join(re.findall(r"[^\W_]+", str(name)[:200].casefold()))


def column_hash(name: str) -> str:
    """Hash a column's name for storage, since in a file with no header the "name" is really a row's text."""
    return hashlib.sha256(name.encode()).hexdigest()[:8]
