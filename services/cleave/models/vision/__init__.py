"""Vision families: an encoder for pictures and video in front of a shared text model."""
