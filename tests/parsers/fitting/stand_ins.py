"""Templates for the models whose own are in no package. They write a turn as those models do."""

# As the encoder of vLLM 0.36 does, with shorter instructions.
QWEN4 = r"""
{%- set effort = reasoning_effort | default('off' if enable_thinking is false else 'high') %}
{%- if effort not in ('xhigh', 'high', 'low', 'off') %}{{ raise_exception('No such effort') }}
{%- elif enable_thinking == (effort == 'off') %}{{ raise_exception('The settings conflict') }}
{%- endif %}
{{- '<|im_start|>system\nReasoning effort is set to ' + effort + '.' }}
{%- for tool in tools or [] %}{{ '\n' + tool | tojson }}{% endfor %}{{ '<|im_end|>\n' }}
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}
{%- if message.role == 'assistant' %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls %}{{ '<tool_call>\n<function=' + call.function.name + '>\n' }}
{%- for key, value in call.function.arguments | items %}{{ '<parameter=' + key + '>\n' }}
{{- (value if value is string else value | tojson) + '\n</parameter>\n' }}
{%- endfor %}{{ '</function>\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>' }}
{%- if effort == 'off' %}</think>{% endif %}
{%- endif %}"""

# MiMo 2.6 has the same tags with no newlines, as xgrammar's structural tag for it shows.
MIMO = QWEN4.replace(r">\n", ">").replace(r"\n<", "<")
