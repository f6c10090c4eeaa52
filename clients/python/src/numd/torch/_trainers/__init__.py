"""`attach`: puts the loop of Hugging Face's Trainer or of Lightning on a `Run`."""
