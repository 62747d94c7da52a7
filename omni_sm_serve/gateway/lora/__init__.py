"""Reads which LoRA adapter a request asks for, and selects it."""
