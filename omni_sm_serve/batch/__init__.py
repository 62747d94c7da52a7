"""Implements `omni-sm-serve batch`, which sends a file of requests and saves the results in a folder."""
