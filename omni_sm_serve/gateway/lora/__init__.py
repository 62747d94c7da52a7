"""A request that asks for an adapter gets that adapter or an error, never the base model."""
