"""Small chat templates, each with one habit that published templates have."""

_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
_REPLY = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def _turns(turn=_TURN, messages="messages"):
    return "{% for m in " + messages + " %}" + turn + "{% endfor %}"


_SYSTEM = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
)
_TOOL_LIST = (
    "Tools:{% for tool in tools %}{{ '\n' + tool | tojson }}{% endfor %}{{ '\n' }}Use <tool_call>."
)
_CALLS = (
    "{% for call in m.tool_calls or [] %}{{ '\n' if m.content or not loop.first }}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}"
)
_TOOL_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}" + _CALLS + "<|im_end|>\n"

NO_TOOLS = _turns() + _REPLY
DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    + NO_TOOLS
)
TRIMS = NO_TOOLS.replace("m.content", "m.content | trim")
PRINTS_DATE = "Today is {{ strftime_now('%d %b %Y, %H:%M:%S.%f') }}.<|im_end|>" + NO_TOOLS
TEXT_AFTER_CONTENT = _turns(_TURN.replace("<|im_end|>", "s ends here<|im_end|>")) + _REPLY
NO_CONTROL_TOKENS = _turns("{{ m.role }}: {{ m.content | trim }}{{ '\n' }}") + "assistant:"
STRICT_ALTERNATION = (
    _turns(
        "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}" + _TURN
    )
    + _REPLY
)
MOVES_SYSTEM = (
    _SYSTEM
    + _turns(
        "{% if m.role == 'system' %}{{ raise_exception('One system message only') }}{% endif %}"
        "<|im_start|>{{ m.role }}\n{{ system + '\n\n' if system and loop.last }}"
        "{{ m.content }}<|im_end|>\n",
        "rest",
    )
    + _REPLY
)
TOOLS_AFTER_SYSTEM = (
    _SYSTEM
    + "<|im_start|>system\n{{ system }}{% if tools %}{{ '\n\n' }}"
    + _TOOL_LIST
    + "{% endif %}<|im_end|>\n"
    + _turns(_TOOL_TURN, "rest")
    + _REPLY
)
TOOLS_FIRST = (
    "{% if tools %}<|im_start|>"
    + _TOOL_LIST
    + "<|im_end|>\n{% endif %}"
    + _turns(_TOOL_TURN)
    + _REPLY
)
# Thinks, and writes a thought only in the turns since the last question.
REWRITES_HISTORY = TOOLS_AFTER_SYSTEM.replace(
    "{{ m.content }}",
    "{% set later = rest[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
    "{% if m.role == 'assistant' and not later %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}",
).replace(_REPLY, _REPLY + "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}")
ALWAYS_THINKS = NO_TOOLS + "<think>\n{{ '' }}"
# Llama's way: no tags around a call, one call a turn, results quoted, tools in the first question.
BARE_CALLS = (
    _turns(
        "<|im_start|>{{ m.role }}\n"
        "{% if tools and m == messages | selectattr('role', 'eq', 'user') | first %}"
        "{% for tool in tools %}{{ tool | tojson(indent=4) + '\n\n' }}{% endfor %}{% endif %}"
        "{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}"
        '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}'
        "{% elif m.role == 'tool' %}{{ m.content | tojson }}"
        "{% else %}{{ m.content | trim }}{% endif %}<|im_end|>\n"
    )
    + _REPLY
)

ALL = {name: value for name, value in dict(vars()).items() if name[0] != "_"}
