"""Images and video: from a URL in a message to pixels, placeholder tokens and rotary positions."""
