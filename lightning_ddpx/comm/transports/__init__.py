"""The data planes, which move tensors once the ranks have agreed on a call."""
