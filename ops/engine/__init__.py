"""What every engine has in common: its protocol, its notes and its cost terms."""
