"""Reading and rewriting any Keras model: tracing, copying, taps, precision and folding."""
