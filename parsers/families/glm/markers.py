"""GLM's markers, besides the think block's."""

from parsers.markers import marker

CALL, CALL_END = marker("<tool_call>"), marker("</tool_call>")
KEY, KEY_END = marker("<arg_key>"), marker("</arg_key>")
VALUE, VALUE_END = marker("<arg_value>"), marker("</arg_value>")
RESULT = marker("<tool_response>")
