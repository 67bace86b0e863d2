"""Choose parts of a tree, and change them: selectors, filters, freezing, surgery and diff."""
