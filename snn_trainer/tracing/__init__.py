"""A user's own network: one step is traced, and run either as a Circuit that is read off the trace or as it is."""
