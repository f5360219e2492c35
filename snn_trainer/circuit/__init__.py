"""The plain values that every network is turned into, and that every back end and export reads."""
