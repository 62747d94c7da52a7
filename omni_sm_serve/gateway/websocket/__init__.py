"""Serves WebSocket connections on the allowed paths, and checks each of their messages."""
