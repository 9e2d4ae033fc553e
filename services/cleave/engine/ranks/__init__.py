"""A worker of several processes: rank 0 runs the engine, and the others follow its calls to the model."""
