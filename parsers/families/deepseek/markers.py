"""DeepSeek's markers, besides the think block's."""

from parsers.markers import marker

CALLS_BEGIN = marker("<｜tool▁calls▁begin｜>")
CALLS_END = marker("<｜tool▁calls▁end｜>")
CALL_BEGIN = marker("<｜tool▁call▁begin｜>")
CALL_END = marker("<｜tool▁call▁end｜>")
SEPARATOR = marker("<｜tool▁sep｜>")
OUTPUTS_BEGIN = marker("<｜tool▁outputs▁begin｜>")
OUTPUT_BEGIN = marker("<｜tool▁output▁begin｜>")

DSML = marker("｜DSML｜")
