"""Implements `omni-sm-serve package`, which puts a model and its adapters in S3 as an uncompressed artifact."""
