"""The requests that the gateway sends itself before it reports ready, and before an adapter is first used."""
