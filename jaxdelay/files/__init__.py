"""Logs in, controllers in and out."""
