"""What a tree is: kinds, fields, specs, storage, containers, and the walk over it."""
