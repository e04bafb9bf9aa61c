"""The limits that have no flag. Each is well above what real clients need.

docs/guides/operations.md lists those that a request can exceed.
"""

from parsers import json_text

HEADER_BYTES = 1 << 20
NESTING = json_text.NESTING  # levels of JSON in a body
COMMAS = 2_000_000  # in a body: a cheap bound on its number of values, before parsing
OBJECTS = 400_000  # in a body, since checking and freeing them delays other streams
MESSAGES = 50_000
TOOLS = 1024
ALL_SCHEMAS_BYTES = 2 << 20  # of all a request's tools
IMAGES = 64  # in one prompt
IMAGE_BYTES = 20 << 20
IMAGE_PIXELS = 1 << 26
# The bytes of memory and seconds of CPU for an image, in each of a worker's two decoders.
IMAGE_DECODERS = ((64 << 20, 1), (300 << 20, 10))
CHOICES = 16  # `n`
COMPLETIONS = 256  # a batch's prompts, times `n`
TEXT_TOKENS = 1 << 20  # of a text that is only tokenised, or is then cut to fit
STOP_STRINGS = 64
STOP_STRING = 1024  # characters
STOP_TOKENS = 128
BAD_WORDS = 1024  # each as long as a stop string
TOP_LOGPROBS = 20
PROBE_TOKENS = 16  # a request for this many tokens or fewer is taken for a health check
RECOVERIES = 8
FAILOVERS = 2
WAITING_PARTS = 1024  # deltas queued for a slow client before reading from the engine pauses
KEPT_BYTES = 64 << 20  # of the tapes of failed turns, over all workers
