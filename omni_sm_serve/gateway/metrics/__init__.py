"""Measures the gateway, for Prometheus and for CloudWatch."""
