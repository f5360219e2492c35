"""A network on its way elsewhere: what it costs to run, its step as one C++ file, and NIR."""
