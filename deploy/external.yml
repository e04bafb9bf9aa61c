# Leaves the hosted engine out, for a gateway in front of vLLM or SGLang. The presets include it.

services:
  engine:
    profiles: [hosted]
