"""Vision families: an encoder for images and video in front of a shared text model."""
