"""Recurrent layers over a forest."""
