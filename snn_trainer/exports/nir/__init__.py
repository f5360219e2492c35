"""Exchanging networks with other simulators through the Neuromorphic Intermediate Representation."""
