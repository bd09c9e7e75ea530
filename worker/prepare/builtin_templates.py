"""The chat templates that data.template can name, for models that have none."""

from typing import NamedTuple


class Builtin(NamedTuple):
    # Added to a tokenizer that lacks them. The first ends a turn.
    special_tokens: tuple[str, ...]
    text: str


# Tools are written in Hermes' tags, for which serving engines have a parser.
_CHATML = r"""{%- set has_system = messages and messages[0].role == 'system' %}
{%- if tools %}
    {{- '<|im_start|>system\n' + (messages[0].content + '\n\n' if has_system else '') }}
    {{- 'These functions can be called:\n<tools>\n' }}
    {%- for tool in tools %}
        {{- tool | tojson + '\n' }}
    {%- endfor %}
    {{- '</tools>\nTo call one, write its "name" and "arguments" as a JSON object between ' }}
    {{- '<tool_call> and </tool_call>.<|im_end|>\n' }}
{%- endif %}
{%- for message in (messages[1:] if tools and has_system else messages) %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {%- set arguments = call.function.arguments %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- (arguments if arguments is string else arguments | tojson) + '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
"""

_LLAMA_3 = r"""{%- for message in messages %}
    {{- '<|start_header_id|>' + message.role + '<|end_header_id|>\n\n' }}
    {{- message.content | trim + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' }}
{%- endif %}
"""

BUILTINS = {
    "chatml": Builtin(("<|im_end|>", "<|im_start|>"), _CHATML),
    "llama3": Builtin(("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"), _LLAMA_3),
}
