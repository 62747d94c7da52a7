"""Creates, updates and removes endpoints."""
