"""Sparse tensors. Their operators compute on the stored values, which are dense tensors."""
