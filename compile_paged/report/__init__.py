"""Matches, misses and graph breaks, and their wording."""
