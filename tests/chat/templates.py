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


def _calling(call, *, between="", around="{}", tools=_TOOL_LIST, result="{{ m.content }}"):
    """A template whose calls `c` are written so, and which shows thoughts in square tags."""
    calls = "{% for c in m.tool_calls | map(attribute='function') %}" + call
    calls += "{{ '" + between + "' if not loop.last }}{% endfor %}"
    turn = (
        "<|im_start|>{{ m.role }}\n{{ '[THINK]' + m.thinking + '[/THINK]' if m.thinking }}"
        "{% if m.role == 'tool' %}" + result + "{% else %}{{ m.content }}{% endif %}"
        "{% if m.tool_calls %}" + around.replace("{}", calls) + "{% endif %}<|im_end|>\n"
    )
    return "{% if tools %}<|im_start|>" + tools + "<|im_end|>\n{% endif %}" + _turns(turn) + _REPLY


_EACH_ARGUMENT = "{% for k, v in c.arguments.items() %}"
# Values stand bare between tags, calls share a section, and tools have a notation of their own.
TAGGED_FIELDS = _calling(
    "<do {{ c.name }}>\n" + _EACH_ARGUMENT + "<with {{ k }}>\n"
    "{{ v if v is string or v is boolean else v | tojson }}\n</with>\n{% endfor %}</do>",
    between="\\n",
    around="<tool_call>\n{}\n</tool_call>",
    tools="{% for t in tools | map(attribute='function') %}~ {{ t.description }}\n{{ t.name }}("
    "{% for k in t.parameters.properties %}<{{ k }}><think>{% endfor %})\n{% endfor %}",
)
FLAGGED_FIELDS = _calling(
    "<tool_call>{{ c.name }}" + _EACH_ARGUMENT + "<set {{ k }} as {{ 'text' if v is string else "
    "'json' }}>{{ v if v is string else v | tojson }}<|endoftext|>{% endfor %}</tool_call>"
)
PYTHON_CALLS = _calling(
    "{{ c.name }}(" + _EACH_ARGUMENT + '{{ k }}={{ "\'" + v + "\'" if v is string else v }}'
    "{{ ', ' if not loop.last }}{% endfor %})",
    between=", ",
    around="<tool_call>[{}]</tool_call>",
)
# Strings stand between control tokens, at any depth, and a result names its tool.
QUOTED_FIELDS = (
    "{% macro put(v) %}{% if v is string %}<|endoftext|>{{ v }}<|endoftext|>"
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ put(x) }}"
    "{{ ',' if not loop.last }}{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ put(x) }}"
    "{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
) + _calling(
    "<tool_call>run:{{ c.name }}{{ put(c.arguments) }}</tool_call>",
    result="{{ m.name }} gave {{ m.content }}",
)
# Nothing ends a call but its JSON, and ids must have nine characters.
NAMED_JSON = _calling(
    "<tool_call>{{ c.name }}#{{ m.tool_calls[loop.index0].id }}<think>{{ c.arguments | tojson }}",
    result="{{ raise_exception('Bad id') if m.tool_call_id | length != 9 }}"
    "{{ m.tool_call_id }}: {{ m.content }}",
)
NUMBERED_CALLS = _calling(
    "<tool_call>fn.{{ c.name }}:{{ loop.index0 }}<think>{{ c.arguments | tojson }}</tool_call>",
    result="For {{ m.tool_call_id }}: {{ m.content }}",
)

ALL = {name: value for name, value in dict(vars()).items() if name[0] != "_"}

# These two need more tags than the tiny tokenizer has, or change the start of a prompt.
CHANNELS = (
    "{% if tools %}<|start|>{{ tools | tojson }}<|end|>{% endif %}"
    + _turns(
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
        "{% endif %}<|start|>{{ m.role }}{% if m.tool_calls %}"
        "{% set c = m.tool_calls[0].function %}"
        " to=functions.{{ c.name }}<|channel|>commentary<|message|>{{ c.arguments | tojson }}"
        "<|im_end|>{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}"
        "<|message|>{{ m.content }}<|end|>{% endif %}"
    )
    + "<|start|>assistant"
)
SWITCHES = "{{ 'Think. ' if enable_thinking }}{{ reasoning_effort }}<|im_end|>" + NO_TOOLS
