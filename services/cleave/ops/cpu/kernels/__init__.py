"""The kernels' source. Only the process that compiles them imports it."""
