"""`init`: prepare a private copy, trace its call, and evaluate what its leaves depend on."""
