"""Private helpers. Whatever a program may use of them is imported from a module in the root."""
