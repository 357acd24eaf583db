"""Communication between the ranks of a job. It knows nothing of global tensors."""
