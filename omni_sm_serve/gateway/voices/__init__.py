"""Keeps uploaded voices in the store, so that every instance can use them."""
