"""The functions behind the layers of neural networks."""
