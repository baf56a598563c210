"""The Python interface, which the package's top level offers."""
