"""`omni-sm-serve proxy`: OpenAI's API and a playground on loopback, in front of an endpoint or a container."""
