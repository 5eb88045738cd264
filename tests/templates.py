"""Small model-written chat templates, each with the habits of one family's tool calls, and tiny models with them."""

import tiny
import torch
import transformers

TOOLS = "{% for tool in tools or [] %}<turn>tool {{ tool.function | tojson }}<end>{% endfor %}"
ASK = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"


def _turns(reply):
    """A template in which `reply` writes the inside of a turn that has calls."""
    return (
        TOOLS
        + "{% for m in messages %}<turn>{{ m.role }}\n{% if m.tool_calls %}"
        + reply
        + "{% else %}{{ m.content }}{% endif %}<end>{% endfor %}"
    )


def _each_call(body):
    return "{% for call in m.tool_calls %}{% set f = call.function %}" + body + "{% endfor %}"


NATIVE = {
    # One call, as bare JSON, and no words beside it.
    "llama 3.1": _turns(
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time.') }}{% endif %}"
        + _each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
    )
    + ASK,
    # A JSON list after a special token, and no words beside it.
    "mistral nemo": _turns("[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}") + ASK,
    "mistral small": _turns(
        _each_call("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}")
    )
    + ASK,
    "ministral": _turns("{{ m.content }}" + _each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"))
    + ASK,
    # Arguments have no quotes, and booleans are spelled as in Python.
    "qwen xml": _turns(
        "{{ m.content }}"
        + _each_call(
            "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
            "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
        )
    )
    + ASK,
    # Words follow the calls, and the prompt ends with an empty thought that a finished turn does not have.
    "gemma 4": _turns(
        _each_call(
            "<|tool_call>call:{{ f.name }}{{ '{' }}{% for key, value in f.arguments.items() %}{{ key }}:"
            '{% if value is string %}<|"|>{{ value }}<|"|>{% else %}{{ value | tojson }}{% endif %}'
            "{{ '' if loop.last else ',' }}{% endfor %}}<tool_call|>"
        )
        + "{{ m.content }}"
    )
    + "{% if add_generation_prompt %}<turn>assistant\n<|channel>thought\n<channel|>{% endif %}",
    # Only the first call is written, every message names its channel, and a tool must have a description.
    "gpt-oss": "{% for tool in tools or [] %}{{ tool.function.name + ': ' + tool.function.description }}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}"
    "{{ '<end>' if loop.last else '<|end|>' }}"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
}
PYTHON_CALLS = (
    _turns(
        "{{ m.content }}<|tool_call>["
        + _each_call(
            "{{ f.name }}({% for key, value in f.arguments.items() %}{{ key }}={{ value | tojson }}"
            "{{ '' if loop.last else ', ' }}{% endfor %}){{ '' if loop.last else ', ' }}"
        )
        + "]<tool_call|>"
    )
    + ASK
)
PYTHON_CALLS_RESPONSE = {
    "start_anchor": "<turn>assistant\n",
    "fields": {
        "content": {},
        "tool_calls": {
            "open": "<|tool_call>",
            "close": "<tool_call|>",
            "content": "python-call-list",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
            "transform_each": True,
        },
    },
}
_SPECIAL = (
    '[TOOL_CALLS] [CALL_ID] [ARGS] <|tool_call> <tool_call|> <|"|> <|channel> <channel|> '
    "<|start|> <|channel|> <|message|> <|end|> <|call|>"
)


def save_model(folder, template, response_template=None):
    """A tiny Llama whose tokenizer has all those families' special tokens."""
    torch.manual_seed(0)
    tokenizer = tiny.tokenizer("llama")
    tokenizer.add_tokens(_SPECIAL.split(), special_tokens=True)
    tokenizer.chat_template, tokenizer.response_template = template, response_template
    model = transformers.AutoModelForCausalLM.from_config(tiny.config("llama", len(tokenizer)))
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["</s>", "<|call|>"])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
