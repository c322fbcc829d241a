"""For each family of models: a template written to have its traits, its tokens, and how it calls double(n=21)."""

# ruff: noqa: RUF001

from dataclasses import dataclass

from transformers import AutoConfig

from tests.support import tiny

# It opens the reasoning in the prompt, reads that from a field, and writes every argument as bare text.
QWEN35 = r"""
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\n' }}
  {%- if m.role == 'assistant' and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
    {{- '<think>\n' + m.reasoning_content | default('') + '\n</think>\n\n' }}
  {%- endif %}
  {{- m.content }}
  {%- for call in m.tool_calls or [] %}
    {{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
    {%- for key, value in call.function.arguments.items() %}
      {{- '<parameter=' + key + '>\n' ~ value ~ '\n</parameter>\n' }}
    {%- endfor %}
    {{- '</function>\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}"""

# No token ends a turn: the model stops with the one that begins the next.
GLM = r"""
{%- if tools %}{{ '<|system|>' + tools | tojson }}{% endif %}
{%- for m in messages %}
  {{- ('<|observation|>' if m.role == 'tool' else '<|' + m.role + '|>') + m.content }}
  {%- for call in m.tool_calls or [] %}
    {{- '<tool_call>' + call.function.name }}
    {%- for key, value in call.function.arguments.items() %}
      {{- '<arg_key>' + key + '</arg_key><arg_value>' ~ value ~ '</arg_value>' }}
    {%- endfor %}
    {{- '</tool_call>' }}
  {%- endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}"""

# It insists on ids, and on a call before each result. The system message moves to the last turn, if that is a user's.
MISTRAL = r"""
{%- if tools %}{{ '[AVAILABLE_TOOLS]' + tools | tojson }}{% endif %}
{%- for m in messages if m.role != 'system' %}
  {%- if m.role == 'user' %}
    {{- '[INST]' + (messages[0].content if loop.last and messages[0].role == 'system' else '') }}
    {{- m.content + '[/INST]' }}
  {%- elif m.role == 'tool' %}
    {%- if loop.previtem.role != 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}
    {{- '[TOOL_RESULTS]' + m.tool_call_id + m.content + '[/TOOL_RESULTS]' }}
  {%- else %}
    {{- m.content }}
    {%- for call in m.tool_calls or [] %}
      {%- if call.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}
      {{- '[TOOL_CALLS]' + call.function.name + '[CALL_ID]' + call.id + '[ARGS]' + call.function.arguments | tojson }}
    {%- endfor %}
    {{- '</s>' }}
  {%- endif %}
{%- endfor %}"""

# A result takes its name from the call. Reasoning is kept until an answer follows, and the last answer ends otherwise.
GPT_OSS = r"""
{%- if tools %}{{ '<|start|>developer<|message|>' + tools | tojson + '<|end|>' }}{% endif %}
{%- set final = not add_generation_prompt and not messages[-1].tool_calls %}
{%- for m in messages %}
  {%- if m.thinking and (loop.last or (m.tool_calls and not final)) %}
    {{- '<|start|>assistant<|channel|>analysis<|message|>' + m.thinking + '<|end|>' }}
  {%- endif %}
  {%- if m.tool_calls %}
    {%- if m.thinking and m.content %}{{ raise_exception('either thinking or content') }}{% endif %}
    {%- set call = m.tool_calls[0].function %}
    {{- '<|start|>assistant to=functions.' + call.name + '<|channel|>commentary json<|message|>' }}
    {{- call.arguments | tojson + '<|call|>' }}
  {%- elif m.role == 'assistant' %}
    {{- '<|start|>assistant<|channel|>final<|message|>' + m.content + ('<|return|>' if loop.last else '<|end|>') }}
  {%- else %}
    {{- '<|start|>' + ('functions.' + loop.previtem.tool_calls[0].function.name if m.role == 'tool' else m.role) }}
    {{- '<|message|>' + m.content + '<|end|>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""

# Calls and their results are inside the model's turn, and any text after a call ends that turn.
GEMMA4 = r"""
{%- if tools %}{{ '<|turn>system\n' + tools | tojson + '<turn|>\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {{- 'response:' + m.name + '{value:<|"|>' + m.content + '<|"|>}<tool_response|>' }}
  {%- else %}
    {%- if loop.first or loop.previtem.role != 'tool' %}
      {{- '<|turn>' + m.role.replace('assistant', 'model') + '\n' }}
    {%- endif %}
    {%- if m.reasoning and m.tool_calls %}{{ '<|channel>thought\n' + m.reasoning + '\n<channel|>' }}{% endif %}
    {%- for call in m.tool_calls or [] %}
      {{- '<|tool_call>call:' + call.function.name }}
      {{- call.function.arguments | tojson | replace('"', '') + '<tool_call|>' }}
    {%- endfor %}
    {{- m.content + '<turn|>\n' if m.content else '<|tool_response>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}{{ '<|turn>model\n' }}{% endif %}"""

# It lists no tools, wants arguments as text, and strips all reasoning.
DEEPSEEK = r"""
{%- for m in messages %}
  {%- if m.role == 'assistant' %}
    {%- if loop.previtem.role != 'tool' %}<｜Assistant｜>{% endif %}
    {%- if m.tool_calls %}<｜tool▁calls▁begin｜>
      {%- for call in m.tool_calls %}
        {{- '<｜tool▁call▁begin｜>function<｜tool▁sep｜>' + call.function.name }}
        {{- '\n```json\n' + call.function.arguments + '\n```<｜tool▁call▁end｜>' }}
      {%- endfor %}<｜tool▁calls▁end｜>
    {%- else %}{{ m.content.split('</think>') | last }}{% endif %}<｜end▁of▁sentence｜>
  {%- else %}{{ {'user': '<｜User｜>', 'tool': '<｜tool▁output▁begin｜>'}.get(m.role, '') + m.content }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}<｜Assistant｜>{{ opening }}{% endif %}"""

# It knows no tools, and refuses a system message.
GEMMA1 = r"""
{%- for m in messages %}
  {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('user and assistant take turns') }}{% endif %}
  {{- '<start_of_turn>' + loop.cycle('user', 'model') + '\n' + m.content + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""


@dataclass(frozen=True)
class Family:
    template: str
    special: str  # the scripted model stops with the second
    tags: str
    call: str  # through the token that stops it
    after: str  # what the model is then shown for the result 42

    def save(self, folder):
        """All of a model that `Chat` reads."""
        AutoConfig.for_model("llama", max_position_embeddings=4096, eos_token_id=0).save_pretrained(folder)
        tiny.tokenizer(self.template, self.special.split(), self.tags.split()).save_pretrained(folder)
        return folder


_HERMES = '<tool_call>{"name": "double", "arguments": {"n": 21}}</tool_call>'
_TURNS = "<｜User｜> <｜Assistant｜> <think> </think>"
FAMILIES = {
    "qwen3.5": Family(
        QWEN35,
        "<|im_start|> <|im_end|>",
        "<think> </think> <tool_call> </tool_call>",
        "Hm.</think><tool_call><function=double><parameter=n>21</parameter></function></tool_call><|im_end|>",
        "\n<|im_start|>tool\n42<|im_end|>\n<|im_start|>assistant\n<think>\n",
    ),
    "glm": Family(
        GLM,
        "<|user|> <|observation|> <|assistant|> <|system|>",
        "<tool_call> </tool_call>",
        "<tool_call>double\n<arg_key>n</arg_key>\n<arg_value>21</arg_value>\n</tool_call><|observation|>",
        "42<|assistant|>",
    ),
    "mistral": Family(
        MISTRAL,
        "[INST] </s> [/INST] [TOOL_CALLS] [CALL_ID] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]",
        "",
        '[THINK]Hm.[/THINK][TOOL_CALLS]double[CALL_ID]abcDEF123[ARGS]{"n":21}</s>',
        "[TOOL_RESULTS]abcDEF12342[/TOOL_RESULTS]",
    ),
    "gpt-oss": Family(
        GPT_OSS,
        "<|start|> <|call|> <|return|> <|end|> <|channel|> <|message|> <|constrain|>",
        "",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.double <|constrain|>json<|message|>{"n":21}<|call|>',
        "<|start|>functions.double<|message|>42<|end|><|start|>assistant",
    ),
    "gemma4": Family(
        GEMMA4,
        '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>',
        "",
        "<|channel>thought\nHm.<channel|>Wait.<|tool_call>call:double{n:21}<tool_call|><|tool_response>",
        'response:double{value:<|"|>42<|"|>}<tool_response|>',
    ),
    "deepseek": Family(
        DEEPSEEK,
        "<｜begin▁of▁sentence｜> <｜end▁of▁sentence｜>",
        f"{_TURNS} <｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜>",
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>double\n```json\n{"n":21}\n```'
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>",
        "<｜tool▁output▁begin｜>42",
    ),
    "r1-distill": Family(
        DEEPSEEK.replace("{{ opening }}", r"{{ '<think>\n' }}"),
        "<｜begin▁of▁sentence｜> <｜end▁of▁sentence｜>",
        _TURNS,
        f"Hm.</think>{_HERMES}<｜end▁of▁sentence｜>",
        "<｜User｜><tool_response>\n42\n</tool_response><｜Assistant｜><think>\n",
    ),
    "gemma1": Family(
        GEMMA1,
        "<start_of_turn> <end_of_turn>",
        "",
        f"{_HERMES}<end_of_turn>",
        "\n<start_of_turn>user\n<tool_response>\n42\n</tool_response><end_of_turn>\n<start_of_turn>model\n",
    ),
}
