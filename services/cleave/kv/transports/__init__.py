"""The ways in which the bytes that a handle names reach the receiver."""
