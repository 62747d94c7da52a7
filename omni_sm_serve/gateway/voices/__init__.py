"""Uploaded voices, kept in the store so that every instance has them."""
