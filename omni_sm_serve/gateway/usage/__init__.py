"""Counts what each request, job and socket has used, for its log line and its reply."""
