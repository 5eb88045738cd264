"""Writes the Modelfile with which Ollama builds the same prompts as the learner.

Ollama does not run a GGUF file's Jinja template. It substitutes a similar Go template of its own, which may lack the
default system prompt that every training row had. So the Go template is put together from what the real one writes.
"""

import json
import logging
import re
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from everlearn.lm.export.gguf import added_bos_id
from everlearn.models.tokens import ExampleTokenizer

log = logging.getLogger(__name__)

USAGE_WITH_OLLAMA = "\n## Ollama\n\nRun `ollama create NAME` in this folder. Its Modelfile takes no tools.\n"
_CONTENT = "EVERLEARN_MESSAGE"
# Ollama samples by default, and penalises repeated tokens, which would spoil a value that is copied from the input.
_MODELFILE = '''FROM ./model.gguf
PARAMETER temperature 0
PARAMETER repeat_penalty 1
TEMPLATE """
{{- if .System }}{{ <before_system> }}{{ .System }}{{ <after_system> }}{{ else }}{{ <opening> }}{{ end }}
{{- range $index, $message := .Messages }}
  {{- if eq .Role "user" }}{{ .Content }}
    {{- if eq (len (slice $.Messages $index)) 1 }}{{ <ending> }}{{ else }}{{ <after_user> }}{{ end }}
  {{- else if eq .Role "assistant" }}{{ .Content }}
    {{- if ne (len (slice $.Messages $index)) 1 }}{{ <after_assistant> }}{{ end }}
  {{- end }}
{{- end }}"""
'''


def write_modelfile(folder: Path, tokens: ExampleTokenizer, template: Any) -> bool:
    """Write `folder`/Modelfile, if the model has a chat template that puts fixed text around each message.

    Return whether it was written.
    """
    if not tokens.uses_chat_template:
        return False

    def text_around(*roles: str) -> list[str]:
        messages = [{"role": role, "content": _CONTENT} for role in roles]
        text = template if isinstance(template, str) else template["default"]
        prompt = tokens.tokenizer.apply_chat_template(
            messages, chat_template=text, tokenize=False, add_generation_prompt=True
        )
        if (bos_id := added_bos_id(tokens)) is not None:  # Ollama adds it too
            prompt = prompt.removeprefix(tokens.tokenizer.convert_ids_to_tokens(bos_id))
        return str(prompt).split(_CONTENT)

    try:
        opening, after_user, after_assistant, ending = text_around("user", "assistant", "user")
        before_system, after_system, _ = text_around("system", "user")
        expected = [before_system, after_system, after_user, after_assistant, ending]
        is_fixed = text_around("system", "user", "assistant", "user") == expected
    except (TemplateError, ValueError):
        is_fixed = False
    if not is_fixed:
        log.warning("This chat template cannot be translated for Ollama, so no Modelfile is written.")
        return False
    parts = {
        "opening": opening,
        "before_system": before_system,
        "after_system": after_system,
        "after_user": after_user,
        "after_assistant": after_assistant,
        "ending": ending,
    }
    # A JSON string is also a Go string, and cannot hold the three quotation marks that would end the template.
    modelfile = re.sub(r"<(\w+)>", lambda name: json.dumps(parts[name[1]], ensure_ascii=False), _MODELFILE)
    (folder / "Modelfile").write_text(modelfile, encoding="utf-8")
    return True
