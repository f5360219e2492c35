"""The native GPU back end."""
