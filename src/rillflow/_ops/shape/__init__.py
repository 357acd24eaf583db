"""Views, copies, and operators that rearrange elements."""
