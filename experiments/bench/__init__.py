"""The parts of benchmark.py. Peers' modules import neither snn_trainer nor each other's libraries."""
