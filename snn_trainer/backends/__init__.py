"""Circuits, and the back ends that run them. Nothing here knows what kind of network a circuit came from."""
