# Leaves the hosted engine out, for a gateway in front of another. The presets include it.

services:
  engine:
    profiles: [hosted]
