"""What a client does around its local steps."""
