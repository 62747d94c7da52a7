"""Routes that the gateway answers or rewrites."""
