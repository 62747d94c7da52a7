"""Creating and removing endpoints."""
