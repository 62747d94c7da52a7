"""Sends the engine small requests before the gateway reports ready, and before an adapter is first used."""
