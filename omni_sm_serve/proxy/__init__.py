"""Implements `omni-sm-serve proxy`, which serves OpenAI's API and a playground in front of an endpoint or container."""
