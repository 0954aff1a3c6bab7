"""Find the libraries that would load with TensorFlow and NumPy."""
