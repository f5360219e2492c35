"""What runs a circuit. Nothing here knows what kind of network the circuit came from."""
