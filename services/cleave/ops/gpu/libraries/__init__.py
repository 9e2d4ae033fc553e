"""The tensor libraries that can hold the GPU path's memory and streams."""
