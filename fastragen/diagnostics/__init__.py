"""Measures of template collapse."""
