"""Chat templates in the styles of three model families, written to have the traits that matter across turns."""

from tests.support.tiny import CHATML

# It trims every message, lists tools in the first turn, writes a call as bare JSON and quotes a tool's result.
LLAMA3 = r"""{{- '<|begin_of_text|>' }}
{%- if tools %}{{ '<|start_header_id|>system<|end_header_id|>\n\n' + tools | tojson + '<|eot_id|>' }}{% endif %}
{%- for m in messages %}
  {{- '<|start_header_id|>' + ('ipython' if m.role == 'tool' else m.role) + '<|end_header_id|>\n\n' }}
  {%- if m.tool_calls %}
    {{- {'name': m.tool_calls[0].function.name, 'parameters': m.tool_calls[0].function.arguments} | tojson }}
  {%- else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}{% endif %}
  {{- '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"""

# It keeps thinking only in replies since the last user message, and gathers tools' results into one user turn.
QWEN3 = r"""
{%- if tools %}{{ '<|im_start|>system\nUse <tool_call> for:\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- set seen = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index %}{% endif %}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {{- ('' if loop.previtem.role == 'tool' else '<|im_start|>user') + '\n<tool_response>\n' + m.content }}
    {{- '\n</tool_response>' + ('' if not loop.last and loop.nextitem.role == 'tool' else '<|im_end|>\n') }}
  {%- else %}
    {%- set parts = m.content.split('</think>') if m.role == 'assistant' else [m.content] %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {%- if parts | length > 1 and loop.index > seen.user %}
      {{- '<think>\n' + parts[0].replace('<think>', '') | trim + '\n</think>\n\n' }}
    {%- endif %}
    {{- parts[-1].lstrip('\n') }}
    {%- for call in m.tool_calls or [] %}{{ '\n<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}{% endfor %}
    {{- '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
# The arguments of tiny.tokenizer. In each, token 2 ends a turn.
STYLES = {
    "chatml": (CHATML,),
    "llama3": (LLAMA3, ("<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>")),
    "qwen3": (QWEN3, ("<|im_start|>", "<|im_end|>"), _TAGS),
}
