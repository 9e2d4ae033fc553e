"""Replies in their wire formats, whole and streamed."""
