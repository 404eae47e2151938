"""`learn.interpret()`: where a model goes wrong."""
