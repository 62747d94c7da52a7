"""Voices and video jobs that all instances share through OMNI_SM_STORE."""
