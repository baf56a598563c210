"""Running the model's forward pass a few layers at a time, on any layout."""
