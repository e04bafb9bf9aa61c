"""Where tokens come from. Nothing here knows a format, and nothing here is public API."""
