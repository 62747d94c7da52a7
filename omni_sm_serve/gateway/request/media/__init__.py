"""Input media as people have it: found in a request, fetched, and made what the engine expects."""
