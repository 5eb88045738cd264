"""A chat template that gives other programs the very prompts that a learner was trained on.

everlearn passes its own arguments to a model's template, and rewrites the turns that it has no place for. Other
programs do neither, so this template does both itself.
"""

import json
from typing import Any

from everlearn.models.chat_template import TOOLS_PROMPT, each_template
from everlearn.models.tokens import Tokens

# Each of these is followed by a newline, which Jinja drops. The first two mirror `ChatTemplate.messages`.
_TOOLS_AS_WORDS = r"""{%- set everlearn = namespace(turns=[], text="", needed=tools) -%}
{%- for message in messages -%}
  {%- if message.role == "tool" or message.tool_calls -%}{%- set everlearn.needed = true -%}{%- endif -%}
{%- endfor -%}
{%- if everlearn.needed -%}
  {%- for message in messages -%}
    {%- set role = "user" if message.role == "tool" else message.role -%}
    {%- set everlearn.text = message.content or "" -%}
    {%- if message.role == "tool" -%}
      {%- set everlearn.text = "<tool_response>\n" ~ everlearn.text ~ "\n</tool_response>" -%}
    {%- endif -%}
    {%- for call in message.tool_calls or [] -%}
      {%- set arguments = call.function.arguments -%}
      {%- set everlearn.text = everlearn.text ~ ("\n" if everlearn.text else "") ~ '<tool_call>\n{"name": '
        ~ (call.function.name | tojson) ~ ', "arguments": '
        ~ (arguments if arguments is string else (arguments | tojson)) ~ "}\n</tool_call>" -%}
    {%- endfor -%}
    {%- if everlearn.turns and everlearn.turns[-1].role == role -%}
      {%- set everlearn.text = everlearn.turns[-1].content ~ "\n" ~ everlearn.text -%}
      {%- set everlearn.turns = everlearn.turns[:-1] -%}
    {%- endif -%}
    {%- set everlearn.turns = everlearn.turns + [{"role": role, "content": everlearn.text}] -%}
  {%- endfor -%}
  {%- if tools -%}
    {%- set everlearn.text = "" -%}
    {%- if everlearn.turns[0].role == "system" -%}
      {%- set everlearn.text = everlearn.turns[0].content ~ "\n\n" -%}
      {%- set everlearn.turns = everlearn.turns[1:] -%}
    {%- endif -%}
    {%- set everlearn.text = everlearn.text ~ BEFORE_TOOLS -%}
    {%- for tool in tools -%}
      {%- set everlearn.text = everlearn.text ~ ("" if loop.first else "\n") ~ (tool.function | tojson) -%}
    {%- endfor -%}
    {%- set everlearn.turns = [{"role": "system", "content": everlearn.text ~ AFTER_TOOLS}] + everlearn.turns -%}
  {%- endif -%}
  {%- set messages = everlearn.turns -%}
  {%- set tools = none -%}
{%- endif %}
"""
_SYSTEM_AS_USER = r"""{%- if messages | length > 1 and messages[0].role == "system" and messages[1].role == "user" -%}
  {%- set messages = [{"role": "user", "content": messages[0].content ~ "\n\n" ~ messages[1].content}]
    + messages[2:] -%}
{%- endif %}
"""
_NO_TEMPLATE = r"""{%- for message in messages -%}
  {{- message.content if loop.last else message.role ~ ": " ~ message.content ~ "\n" -}}
{%- endfor -%}"""


def portable_template(tokens: Tokens, thinks: bool, *, forced: bool = False) -> Any:
    """`thinks` is the default of `enable_thinking`. If it is `forced`, the caller's own value is ignored."""
    before, after = map(json.dumps, TOOLS_PROMPT.format("\0").split("\0"))
    tools_as_words = _TOOLS_AS_WORDS.replace("BEFORE_TOOLS", before).replace("AFTER_TOOLS", after)
    if not tokens.chat:
        return tools_as_words + _NO_TEMPLATE
    template, default = tokens.template, json.dumps(thinks)
    thinking = default if forced else f"enable_thinking if enable_thinking is defined else {default}"

    def portable(text: str) -> str:
        openings = [
            f"{{% set enable_thinking = {thinking} %}}\n" * ("enable_thinking" in text),
            tools_as_words * (not template.takes_tools and tools_as_words not in text),
            _SYSTEM_AS_USER * (not template.takes_system),
        ]
        return "".join(openings) + template.dated(text)

    # With the choices written down, a learner that is made from the export goes on in the same format.
    recorded = template.with_choices(template.choices)
    if isinstance(recorded, dict) and not template.takes_tools:
        recorded = recorded["default"]  # or a program would switch to the one named tool_use
    return each_template(recorded, portable)
