"""What the other subpackages share: errors, arguments, streams and other libraries' arrays."""
