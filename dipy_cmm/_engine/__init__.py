"""The Cython fitting engine. Only `models` and `inference` use it."""
