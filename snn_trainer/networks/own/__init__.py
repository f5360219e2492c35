"""A user's own network: one step is traced, and run either as it is or as a Circuit that is read off the trace."""
