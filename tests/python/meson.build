# The Python package's tests, each in an environment of its own.
