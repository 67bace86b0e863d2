"""What a module class may declare, and what its fields may hold."""
