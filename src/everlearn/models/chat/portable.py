"""Building a chat template with which other programs render exactly the prompts that a learner was trained on.

everlearn passes its own arguments to a model's template, and rewrites the turns that the template does not support.
Other programs do neither, so the exported template does both in Jinja.
"""

import json
from typing import Any

from everlearn.models.chat.template import TOOLS_PROMPT, map_templates
from everlearn.models.tokens import ExampleTokenizer

# The first two snippets mirror `ChatTemplate.to_messages`. Each ends in a newline, which Jinja drops.
_INLINE_TOOLS = r"""{%- set everlearn = namespace(turns=[], text="", needed=tools) -%}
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


def portable_template(tokens: ExampleTokenizer, thinks: bool, *, forced: bool = False) -> Any:
    """Return the source of a self-contained chat template, or a dict of sources if the model has named templates.

    `thinks` is the default of `enable_thinking`. If `forced` is set, the calling program cannot override it.
    """
    # The text on each side of the prompt's placeholder, as Jinja string literals.
    before, after = map(json.dumps, TOOLS_PROMPT.format("\0").split("\0"))
    inline_tools = _INLINE_TOOLS.replace("BEFORE_TOOLS", before).replace("AFTER_TOOLS", after)
    if not tokens.uses_chat_template:
        return inline_tools + _NO_TEMPLATE
    template, default = tokens.template, json.dumps(thinks)
    thinking = default if forced else f"enable_thinking if enable_thinking is defined else {default}"

    def make_portable(source: str) -> str:
        preamble = ""
        if "enable_thinking" in source:
            preamble += f"{{% set enable_thinking = {thinking} %}}\n"
        if not template.supports_tools and inline_tools not in source:  # an earlier export may have added it
            preamble += inline_tools
        if not template.supports_system:
            preamble += _SYSTEM_AS_USER
        return preamble + template.freeze_date(source)

    # A Jinja comment records how tool calls are written, so that a learner created from the export writes them alike.
    recorded = template.source_with_choices(template.choices)
    if isinstance(recorded, dict) and not template.supports_tools:
        recorded = recorded["default"]  # or a program would switch to the one named tool_use
    return map_templates(recorded, make_portable)
