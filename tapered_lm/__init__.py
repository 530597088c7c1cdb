"""Plumbing that any training program needs. None of the paper is here: see the five scripts."""
