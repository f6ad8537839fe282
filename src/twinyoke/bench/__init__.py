"""Our operators against their installed peers, one family of races in each file."""
