"""Screening: filter tasks by a few pilot episodes, before their groups are paid for."""
