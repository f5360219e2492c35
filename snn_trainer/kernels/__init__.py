"""Ways to run a chain of layers over time: pure functions of arrays, with no BrainPy objects."""
