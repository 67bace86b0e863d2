"""Choose parts of a tree, and make copies in which they are changed.

Nearly every edit has three steps: `walk` lists the tree's sites, `select` chooses among them, and
`rebuild` makes a tree with new values there. `keep` in `leaves.py` is the shortest example.
"""
