"""What a tree is: fields, kinds, storage, paths, selectors and edits."""
