"""Runs smoke and benchmark suites, in the format of AWS's model tests for its vLLM-Omni image."""
