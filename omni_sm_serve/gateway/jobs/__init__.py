"""Runs video jobs and keeps them in the store, so that any instance can answer for them."""
