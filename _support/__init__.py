"""Private helpers of the five lesson files. Their public names are imported from those files."""
