"""Membership, admission and placement, in Redis."""
